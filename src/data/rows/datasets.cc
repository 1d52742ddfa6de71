#include "src/data/rows/datasets.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice::data {

Rows::Rows(std::shared_ptr<const Selection> selection)
    : Rows(std::move(selection), nullptr, /*is_held=*/false) {}

Rows::Rows(std::shared_ptr<const Selection> selection, std::shared_ptr<const RowDivision> division,
           bool is_held)
    : selection_(std::move(selection)),
      division_(std::move(division)),
      is_held_(is_held),
      counts_{.dropped_records = is_held ? 0 : selection_->dropped_records()},
      source_rows_(selection_->packing().sources()) {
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
    ++source_rows_[selection_->source_of(last_record)];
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

namespace {

// kRejected is the bad side of a pair, whose good side comes just before it.
enum class Verdict : uint8_t { kBad, kGood, kRejected };

// For the segment that the row is about to get.
void attach(const formats::TokenFile& file, int64_t record, Row& row) {
  if (!file.record(record).has_attachment) return;
  row.attachments[std::ssize(row.segment_lengths)] = file.attachment(record);
}

}  // namespace

Row Rows::row(int64_t index) const {
  const formats::TokenFile& file = selection_->file();
  Row row;
  for (const auto& [start, tokens, ends_record] : segments_of(index)) {
    const size_t filled = row.tokens.size();
    row.tokens.resize(filled + tokens);
    row.targets.resize(filled + tokens, kUntrained);
    attach(file, start.record, row);
    row.segment_lengths.push_back(narrow<int32_t>(tokens));
    file.read_ids(start.record, start.token, std::span(row.tokens).subspan(filled));
    file.read_labels(start.record, start.token + 1,
                     std::span(row.targets).subspan(filled, ends_record ? tokens - 1 : tokens));
  }
  return row;
}

std::vector<int32_t> Rows::segment_lengths(int64_t index) const {
  std::vector<int32_t> lengths;
  for (const Segment& segment : segments_of(index))
    lengths.push_back(narrow<int32_t>(segment.tokens));
  return lengths;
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

PairDataset::PairDataset(std::shared_ptr<const Selection> selection)
    : selection_(std::move(selection)),
      counts_{.dropped_records = selection_->dropped_records()},
      source_rows_(selection_->packing().sources()) {
  for_each_group(selection_->file(), [&](Group pair) {
    check(pair.end - pair.first == 2, "a pair has ", pair.end - pair.first, " records");
    if (selection_->includes(pair.first)) keep(pair.first);
  });
}

int64_t PairDataset::kept_tokens(int64_t record) const {
  return selection_->packing().kept_tokens(selection_->file().record(record));
}

TokenRecord PairDataset::read(int64_t record) const {
  const formats::TokenFile& file = selection_->file();
  const int64_t kept = kept_tokens(record);
  TokenRecord sequence{std::vector<int32_t>(kept), std::vector<int32_t>(kept, kUntrained)};
  file.read_ids(record, has_prompts() ? file.record(record).tokens - kept : 0, sequence.ids);
  if (!has_prompts()) file.read_labels(record, 0, sequence.labels);
  return sequence;
}

void PairDataset::keep(int64_t first) {
  const int64_t tokens = kept_tokens(first) + (has_pairs() ? kept_tokens(first + 1) : 0);
  firsts_.push_back(first);
  counts_.records = ++counts_.rows;
  ++source_rows_[selection_->source_of(first)];
  counts_.tokens += tokens;
  counts_.longest_row = std::max(counts_.longest_row, tokens);
}

std::vector<TokenRecord> PairDataset::sequences(int64_t index) const {
  std::vector<TokenRecord> all{read(firsts_.at(index))};
  if (has_pairs()) all.push_back(read(firsts_[index] + 1));
  return all;
}

Row PairDataset::row(int64_t index) const {
  std::vector<TokenRecord> segments = sequences(index);
  if (!has_pairs()) {
    const formats::TokenFile& file = selection_->file();
    const int64_t answer = firsts_[index] + 1;
    const std::vector<int32_t> room(file.record(answer).tokens, kUntrained);
    file.read_ids(answer, 0, segments.emplace_back(TokenRecord{room, room}).ids);
  }
  Row row;
  for (const auto& [ids, labels] : segments) {
    attach(selection_->file(), firsts_[index] + std::ssize(row.segment_lengths), row);
    row.tokens.insert(row.tokens.end(), ids.begin(), ids.end());
    row.targets.insert(row.targets.end(), labels.begin() + 1, labels.end());
    row.targets.push_back(kUntrained);
    row.segment_lengths.push_back(narrow<int32_t>(ids.size()));
  }
  return row;
}

std::vector<int32_t> PairDataset::segment_lengths(int64_t index) const {
  const int64_t first = firsts_.at(index);
  const int64_t second =
      has_pairs() ? kept_tokens(first + 1) : selection_->file().record(first + 1).tokens;
  return {narrow<int32_t>(kept_tokens(first)), narrow<int32_t>(second)};
}

HeldOut<PairDataset> PairDataset::hold_out(double share) {
  const Copies copies(*selection_);
  const std::vector<int64_t> all = std::exchange(firsts_, {});
  std::vector<bool> is_original(all.size());
  for (size_t i = 0; i < all.size(); ++i) is_original[i] = copies.original(all[i]) == all[i];
  // The sides of a pair share their prompt, so the second goes where the first does.
  const auto follows = [&](size_t i) {
    return selection_->use() == RecordUse::kVerdicts && i > 0 && all[i - 1] + 2 == all[i] &&
           read(all[i] + 1).ids[0] == static_cast<int32_t>(Verdict::kRejected);
  };
  std::vector<bool> is_candidate = is_original;
  for (size_t i = 0; i < all.size(); ++i) is_candidate[i] = is_original[i] && !follows(i);
  std::vector<bool> is_drawn = draw_held_out(is_candidate, source_rows_, share);
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_original[i] && follows(i)) is_drawn[i] = is_drawn[i - 1];
  }

  counts_ = {};
  std::ranges::fill(source_rows_, 0);
  HeldOut<PairDataset> held{*this};
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_drawn[i]) {
      held.data.keep(all[i]);
    } else if (std::ranges::binary_search(held.data.firsts_, copies.original(all[i]))) {
      held.copies.push_back({all[i], Drop::Cause::kHeldOut});
    } else {
      keep(all[i]);
    }
  }
  counts_.dropped_records = selection_->dropped_records() + std::ssize(held.copies);
  return held;
}

Prompt::Prompt(const Row& row)
    : tokens(row.tokens.begin(), row.tokens.begin() + row.segment_lengths.at(0)),
      answer(row.tokens.begin() + std::ssize(tokens), row.tokens.end() - 1),
      record(row.attachments.empty() ? "" : row.attachments.at(1)) {}

JudgedChat::JudgedChat(Row row)
    : chat(std::move(row)), is_good(chat.tokens.back() == static_cast<int32_t>(Verdict::kGood)) {
  chat.tokens.pop_back();
  chat.targets.pop_back();
  chat.segment_lengths.pop_back();
}

DatasetCounts RandomRows::counts() const {
  return {.records = shape_.rows,
          .tokens = shape_.rows * shape_.sequence_length,
          .rows = shape_.rows,
          .longest_row = shape_.sequence_length};
}

std::vector<int32_t> RandomRows::segment_lengths(int64_t /*index*/) const {
  return {narrow<int32_t>(shape_.sequence_length)};
}

Row RandomRows::row(int64_t index) const {
  check(index >= 0 && index < shape_.rows, "there is no row ", index, " of ", shape_.rows);
  const RandomKey key = key_.with(index);
  std::vector<int32_t> ids(shape_.sequence_length + 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i] = static_cast<int32_t>(key.bits(i) % shape_.vocabulary);
  }
  return {.tokens = {ids.begin(), ids.end() - 1},
          .targets = {ids.begin() + 1, ids.end()},
          .segment_lengths = segment_lengths(index)};
}

}  // namespace sluice::data
