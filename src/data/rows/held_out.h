// What holding out a share takes, whether of rows, pairs or prompts.
#pragma once

#include <cstdint>
#include <vector>

#include "src/data/rows/selection.h"

namespace sluice::data {

// Tells which records repeat an earlier group's. Data with no copies takes no memory here.
class Copies {
 public:
  explicit Copies(const Selection& selection);

  // The record in the same place in the first group with the same ids.
  int64_t original(int64_t record) const {
    return originals_.empty() ? record : originals_[record];
  }

 private:
  std::vector<int64_t> originals_;
};

// Draws that share of each source's candidates, at least one and never all, from all over it. One
// of several sources that is too small for that gives none. The draw takes no seed, so that runs
// with different seeds evaluate on the same rows.
std::vector<bool> draw_held_out(const std::vector<bool>& is_candidate,
                                const std::vector<int64_t>& source_rows, double share);

template <class Data>
struct HeldOut {
  Data data;
  std::vector<Drop> copies;  // of what it holds, which are in neither part
};

// Divides a file's rows between training and evaluation. The rows that are drawn take along the
// rest of their groups, and their tokens are cut out of every copy. Rows are not packed again, so
// a row that has no part in either stays as it is.
class RowDivision {
 public:
  RowDivision(const Selection& selection, double share);

  // Each side's part of the file's `row`th row, which holds `segments`. It may be empty.
  std::vector<Segment> held_part(int64_t row, std::vector<Segment> segments) const;
  std::vector<Segment> trained_part(int64_t row, const std::vector<Segment>& segments) const;

  std::vector<Drop> groups_in_neither(const Selection& selection) const;

 private:
  // Tokens of a record that is no copy.
  struct Stretch {
    int64_t record;
    int64_t first;
    int64_t end;
  };

  void hold(const formats::TokenFile& file, const Segment& segment);
  void merge_held();

  Copies copies_;
  std::vector<bool> is_drawn_;        // by row
  std::vector<bool> is_taken_along_;  // by record
  std::vector<Stretch> held_;         // in order, and apart
};

}  // namespace sluice::data
