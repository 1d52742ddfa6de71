#include "src/data/rows.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {

Rows::Rows(std::shared_ptr<const Selection> selection)
    : Rows(std::move(selection), nullptr, /*is_held=*/false) {}

Rows::Rows(std::shared_ptr<const Selection> selection, std::shared_ptr<const RowDivision> division,
           bool is_held)
    : selection_(std::move(selection)),
      division_(std::move(division)),
      is_held_(is_held),
      counts_{.dropped_records = is_held ? 0 : selection_->dropped_records()} {
  constexpr int64_t kLongestWalk = 64;  // rows
  int64_t last_record = -1;
  selection_->for_each_row([&](int64_t file_row, const std::vector<Segment>& whole) {
    const std::vector<Segment> segments = own_part(file_row, whole);
    if (segments.empty()) return;
    if (waypoints_.empty() || file_row - waypoints_.back().file_row >= kLongestWalk) {
      waypoints_.push_back({whole.front().start, file_row, counts_.rows});
    }
    int64_t tokens = 0;
    for (const Segment& segment : segments) {
      tokens += segment.tokens;
      const int64_t record = segment.start.record;
      if (record != last_record && selection_->opens_group(record)) ++counts_.records;
      last_record = record;
    }
    ++counts_.rows;
    counts_.tokens += tokens;
    counts_.longest_row = std::max(counts_.longest_row, tokens);
  });
}

std::vector<Segment> Rows::own_part(int64_t file_row, const std::vector<Segment>& segments) const {
  if (!division_) return segments;
  return is_held_ ? division_->held_part(file_row, segments)
                  : division_->trained_part(file_row, segments);
}

std::vector<Segment> Rows::segments_of(int64_t index) const {
  check(index >= 0 && index < counts_.rows, "there is no row ", index, " of ", counts_.rows);
  auto [at, file_row, row] =
      *std::prev(std::ranges::upper_bound(waypoints_, index, {}, &Waypoint::row));
  for (;; ++file_row) {
    std::vector<Segment> segments = own_part(file_row, selection_->next_row(at));
    if (!segments.empty() && row++ == index) return segments;
  }
}

Row Rows::row(int64_t index) const {
  const TokenFile& file = selection_->file();
  Row row;
  for (const auto& [start, tokens, ends_record] : segments_of(index)) {
    const size_t filled = row.tokens.size();
    row.tokens.resize(filled + tokens);
    row.targets.resize(filled + tokens, kUntrained);
    row.segment_lengths.push_back(narrow<int32_t>(tokens));
    file.read_ids(start.record, start.token, std::span(row.tokens).subspan(filled));
    file.read_labels(start.record, start.token + 1,
                     std::span(row.targets).subspan(filled, ends_record ? tokens - 1 : tokens));
  }
  return row;
}

HeldOut<Rows> Rows::hold_out(double share) {
  check(!division_, "the rows are divided already");
  const auto division = std::make_shared<const RowDivision>(*selection_, share);
  HeldOut<Rows> held{{selection_, division, /*is_held=*/true},
                     division->groups_in_neither(*selection_)};
  *this = Rows(selection_, division, /*is_held=*/false);
  counts_.dropped_records += std::ssize(held.copies);
  return held;
}

}  // namespace sluice
