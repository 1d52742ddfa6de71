#include "src/data/rows/held_out.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"
#include "src/data/sampler.h"

namespace sluice::data {

Copies::Copies(const Selection& selection) {
  const formats::TokenFile& file = selection.file();
  std::vector<std::pair<uint64_t, int64_t>> groups;  // each one's digest and first record
  for_each_group(file, [&](Group group) {
    // Equal ids may differ in their labels, so that one copy is dropped and another is not.
    for (int64_t record = group.first; record < group.end; ++record) {
      if (!selection.includes(record)) continue;
      groups.emplace_back(group.digest(file), group.first);
      break;
    }
  });
  std::ranges::sort(groups);
  for (size_t i = 1; i < groups.size(); ++i) {
    if (groups[i].first != groups[i - 1].first) continue;
    if (originals_.empty()) {
      originals_.resize(file.records());
      std::iota(originals_.begin(), originals_.end(), 0);
    }
    const auto [first, end] = Group::around(file, groups[i].second);
    std::iota(originals_.begin() + first, originals_.begin() + end,
              originals_[groups[i - 1].second]);
  }
}

namespace {

int64_t count_to_hold(int64_t candidates, double share) {
  return std::max<int64_t>(std::llround(share * static_cast<double>(candidates)), 1);
}

std::vector<bool> draw_from_one_source(const std::vector<bool>& is_candidate, double share) {
  const int64_t rows = std::ssize(is_candidate);
  const int64_t candidates = std::ranges::count(is_candidate, true);
  const int64_t count = count_to_hold(candidates, share);
  if (count >= candidates) return std::vector<bool>(rows);
  const Permutation place_of(rows, RandomKey().with("held out"));
  std::vector<bool> has_candidate(rows);  // by place
  for (int64_t row = 0; row < rows; ++row) has_candidate[place_of(row)] = is_candidate[row];
  int64_t places = 0;
  for (int64_t drawn = 0; drawn < count; ++places) {
    if (has_candidate[places]) ++drawn;
  }
  std::vector<bool> is_drawn(rows);
  for (int64_t row = 0; row < rows; ++row) {
    is_drawn[row] = is_candidate[row] && place_of(row) < places;
  }
  return is_drawn;
}

}  // namespace

std::vector<bool> draw_held_out(const std::vector<bool>& is_candidate,
                                const std::vector<int64_t>& source_rows, double share) {
  std::vector<bool> is_drawn;
  for (const int64_t rows : source_rows) {
    const auto first = is_candidate.begin() + std::ssize(is_drawn);
    const std::vector<bool> own = draw_from_one_source({first, first + rows}, share);
    is_drawn.insert(is_drawn.end(), own.begin(), own.end());
  }
  if (std::ranges::count(is_drawn, true) > 0) return is_drawn;
  const int64_t candidates = std::ranges::count(is_candidate, true);
  throw InputError("data.eval is ", share, ", which holds out ", count_to_hold(candidates, share),
                   " of ", candidates,
                   candidates < std::ssize(is_candidate) ? " different records" : " rows",
                   " and leaves none to train on", source_rows.size() > 1 ? " in its source" : "",
                   ". Give more data, or a shorter data.sequence_length");
}

RowDivision::RowDivision(const Selection& selection, double share)
    : copies_(selection), is_taken_along_(selection.file().records()) {
  // Every group has one chance to be drawn, however many records and copies it has.
  const auto stands_for_group = [&](const Segment& segment) {
    const int64_t record = segment.start.record;
    return copies_.original(record) == record && selection.opens_group(record);
  };
  std::vector<bool> is_candidate;
  std::vector<int64_t> source_rows(selection.packing().sources());
  selection.for_each_row([&](int64_t /*row*/, const std::vector<Segment>& segments) {
    ++source_rows[selection.source_of(segments[0].start.record)];
    is_candidate.push_back(std::ranges::any_of(segments, stands_for_group));
  });
  is_drawn_ = draw_held_out(is_candidate, source_rows, share);
  selection.for_each_row([&](int64_t row, const std::vector<Segment>& segments) {
    if (!is_drawn_[row]) return;
    for (const Segment& segment : segments) hold(selection.file(), segment);
  });
  merge_held();
}

void RowDivision::hold(const formats::TokenFile& file, const Segment& segment) {
  const auto [record, token] = segment.start;
  if (is_taken_along_[record]) return;
  const Group group = Group::around(file, record);
  if (group.end - group.first == 1) {
    held_.push_back({copies_.original(record), token, token + segment.tokens});
    return;
  }
  for (int64_t member = group.first; member < group.end; ++member) {
    is_taken_along_[member] = true;
    held_.push_back({copies_.original(member), 0, file.record(member).tokens});
  }
}

// Copies are cut into rows at different places, so their stretches may overlap.
void RowDivision::merge_held() {
  std::vector<Stretch> all = std::exchange(held_, {});
  std::ranges::sort(all, {}, [](const Stretch& it) { return std::pair(it.record, it.first); });
  for (const Stretch& next : all) {
    if (!held_.empty() && held_.back().record == next.record && held_.back().end >= next.first) {
      held_.back().end = std::max(held_.back().end, next.end);
    } else {
      held_.push_back(next);
    }
  }
}

std::vector<Segment> RowDivision::held_part(int64_t row, std::vector<Segment> segments) const {
  if (!is_drawn_[row]) {
    std::erase_if(segments, [&](const Segment& it) { return !is_taken_along_[it.start.record]; });
  }
  return segments;
}

std::vector<Segment> RowDivision::trained_part(int64_t row,
                                               const std::vector<Segment>& segments) const {
  std::vector<Segment> part;
  if (is_drawn_[row]) return part;
  for (const auto& [start, tokens, ends_record] : segments) {
    const int64_t original = copies_.original(start.record);
    const int64_t end = start.token + tokens;
    int64_t from = start.token;
    auto held =
        std::ranges::upper_bound(held_, std::pair(original, from), {},
                                 [](const Stretch& it) { return std::pair(it.record, it.end); });
    for (; held != held_.end() && held->record == original && held->first < end; ++held) {
      if (held->first > from) part.push_back({{start.record, from}, held->first - from, false});
      from = held->end;
    }
    const bool is_lone_last_token = from > start.token && from + 1 == end && ends_record;
    if (from < end && !is_lone_last_token) {
      part.push_back({{start.record, from}, end - from, ends_record});
    }
  }
  return part;
}

std::vector<Drop> RowDivision::groups_in_neither(const Selection& selection) const {
  std::vector<bool> is_used = is_taken_along_;
  selection.for_each_row([&](int64_t row, const std::vector<Segment>& segments) {
    for (const Segment& segment : is_drawn_[row] ? segments : trained_part(row, segments)) {
      is_used[segment.start.record] = true;
    }
  });
  std::vector<Drop> drops;
  for (int64_t record = 0; record < std::ssize(is_used); ++record) {
    if (selection.includes(record) && !is_used[record] && selection.opens_group(record)) {
      drops.push_back({record, Drop::Cause::kHeldOut});
    }
  }
  return drops;
}

}  // namespace sluice::data
