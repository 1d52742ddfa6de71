#include "src/data/pair_dataset.h"

#include <algorithm>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {

PairDataset::PairDataset(std::shared_ptr<const Selection> selection)
    : selection_(std::move(selection)), counts_{.dropped_records = selection_->dropped_records()} {
  for_each_group(selection_->file(), [&](Group pair) {
    check(pair.end - pair.first == 2, "a pair has ", pair.end - pair.first, " records");
    if (selection_->includes(pair.first)) keep(pair.first);
  });
}

int64_t PairDataset::kept_tokens(int64_t record) const {
  return selection_->packing().kept_tokens(selection_->file().record(record));
}

TokenRecord PairDataset::read(int64_t record) const {
  const TokenFile& file = selection_->file();
  const int64_t kept = kept_tokens(record);
  TokenRecord sequence{std::vector<int32_t>(kept), std::vector<int32_t>(kept, kUntrained)};
  file.read_ids(record, has_pairs() ? 0 : file.record(record).tokens - kept, sequence.ids);
  if (has_pairs()) file.read_labels(record, 0, sequence.labels);
  return sequence;
}

void PairDataset::keep(int64_t first) {
  const int64_t tokens = kept_tokens(first) + (has_pairs() ? kept_tokens(first + 1) : 0);
  firsts_.push_back(first);
  counts_.records = ++counts_.rows;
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
    const TokenFile& file = selection_->file();
    const int64_t answer = firsts_[index] + 1;
    const std::vector<int32_t> room(file.record(answer).tokens, kUntrained);
    file.read_ids(answer, 0, segments.emplace_back(TokenRecord{room, room}).ids);
  }
  Row row;
  for (const auto& [ids, labels] : segments) {
    row.tokens.insert(row.tokens.end(), ids.begin(), ids.end());
    row.targets.insert(row.targets.end(), labels.begin() + 1, labels.end());
    row.targets.push_back(kUntrained);
    row.segment_lengths.push_back(narrow<int32_t>(ids.size()));
  }
  return row;
}

HeldOut<PairDataset> PairDataset::hold_out(double share) {
  const Copies copies(*selection_);
  const std::vector<int64_t> all = std::exchange(firsts_, {});
  std::vector<bool> is_original(all.size());
  for (size_t i = 0; i < all.size(); ++i) is_original[i] = copies.original(all[i]) == all[i];
  const std::vector<bool> is_drawn = draw_held_out(is_original, share);

  counts_ = {};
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
      answer(row.tokens.begin() + std::ssize(tokens), row.tokens.end() - 1) {}

}  // namespace sluice
