#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "src/data/dataset.h"
#include "src/data/held_out.h"
#include "src/data/row_division.h"
#include "src/data/selection.h"

namespace sluice {

// The rows of a token file. It remembers where a few start, which takes half a byte a row, and
// finds the others from there.
class Rows final : public Dataset {
 public:
  explicit Rows(std::shared_ptr<const Selection> selection);

  DatasetCounts counts() const override { return counts_; }
  Row row(int64_t index) const override;

  // Moves a share of the rows to a dataset of their own. Both keep their order.
  HeldOut<Rows> hold_out(double share);

 private:
  struct Waypoint {
    Position start;
    int64_t file_row;  // among all the file's rows
    int64_t row;       // among these
  };

  Rows(std::shared_ptr<const Selection> selection, std::shared_ptr<const RowDivision> division,
       bool is_held);
  std::vector<Segment> own_part(int64_t file_row, const std::vector<Segment>& segments) const;
  std::vector<Segment> segments_of(int64_t index) const;

  std::shared_ptr<const Selection> selection_;
  std::shared_ptr<const RowDivision> division_;  // null: all rows
  bool is_held_;                                 // which side of it
  std::vector<Waypoint> waypoints_;
  DatasetCounts counts_;  // a text that both sides have a part of counts in both
};

}  // namespace sluice
