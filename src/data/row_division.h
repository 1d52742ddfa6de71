#pragma once

#include <cstdint>
#include <vector>

#include "src/data/held_out.h"
#include "src/data/packing.h"
#include "src/data/selection.h"

namespace sluice {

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

  void hold(const TokenFile& file, const Segment& segment);
  void merge_held();

  Copies copies_;
  std::vector<bool> is_drawn_;        // by row
  std::vector<bool> is_taken_along_;  // by record
  std::vector<Stretch> held_;         // in order, and apart
};

}  // namespace sluice
