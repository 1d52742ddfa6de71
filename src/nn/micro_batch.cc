#include "src/nn/micro_batch.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"
#include "src/kernels/tensor.h"

namespace sluice::nn {
namespace {

template <class T>
void append_range(std::vector<T>& to, int64_t first, int64_t count) {
  to.resize(to.size() + count);
  std::iota(to.end() - count, to.end(), narrow<T>(first));
}

// Their places, unless nearly all are trained: then picking them out would cost more than it saves.
std::optional<std::vector<int64_t>> few_trained(const std::vector<int32_t>& targets) {
  constexpr size_t kOneIn = 32;
  std::vector<int64_t> found;
  for (int64_t i = 0; i < std::ssize(targets); ++i) {
    if (targets[i] != kUntrained) found.push_back(i);
  }
  if ((targets.size() - found.size()) * kOneIn < targets.size()) return std::nullopt;
  return found;
}

}  // namespace

MicroBatch::MicroBatch(std::span<const data::Row> some, std::span<const int64_t> where,
                       const Setting& setting)
    : rows(some),
      places(where),
      first_token_id(where[0] * setting.row_length),
      group(setting.group),
      experts(setting.experts),
      key_(setting.dropout) {
  std::vector<int32_t> all_tokens;
  std::vector<int32_t> all_targets;
  std::vector<int32_t> all_positions;
  std::vector<int64_t> ids;
  auto place = places.begin();
  for (const data::Row& row : rows) {
    all_tokens.insert(all_tokens.end(), row.tokens.begin(), row.tokens.end());
    all_targets.insert(all_targets.end(), row.targets.begin(), row.targets.end());
    append_range(ids, *place++ * setting.row_length, std::ssize(row.tokens));
    for (const int32_t length : row.segment_lengths) {
      append_range(all_positions, 0, length);
      segments.lengths.push_back(length);
      sequence_lengths_.push_back(length);
    }
  }
  check(!all_tokens.empty() && all_tokens.size() == all_positions.size(), "a malformed batch");
  if (group != nullptr) filler_ = round_up(std::ssize(ids), group->size()) - std::ssize(ids);
  if (filler_ > 0) segments.lengths.push_back(narrow<int32_t>(filler_));

  tokens = kernels::upload(own_part(std::move(all_tokens), 0), setting.device);
  positions = kernels::upload(own_part(std::move(all_positions), 0), setting.device);
  const std::vector<int32_t> own_targets = own_part(std::move(all_targets), kUntrained);
  targets = kernels::upload(own_targets, setting.device);
  if (const auto few = few_trained(own_targets)) trained = kernels::upload(*few, setting.device);
  ids.resize(ids.size() + filler_);
  all_token_ids_ = kernels::upload(ids, setting.device);
  token_ids_ = all_token_ids_.narrow(0, group != nullptr ? group->member() * size() : 0, size());
  lay_out_segments(setting.device);
  segments.full_rows = std::ranges::min(segments.lengths) == setting.sequence_length;
}

MicroBatch::MicroBatch(std::span<const Continuation> parts, KeyValueCache& into, at::Device device)
    : cache(&into) {
  std::vector<int32_t> all_tokens;
  std::vector<int32_t> all_positions;
  std::vector<int32_t> all_places;
  std::vector<kernels::Sequences::InCache> cached;
  for (const Continuation& part : parts) {
    const int64_t end = part.position + std::ssize(part.tokens);
    all_tokens.insert(all_tokens.end(), part.tokens.begin(), part.tokens.end());
    for (int64_t position = part.position; position < end; ++position) {
      all_positions.push_back(narrow<int32_t>(position));
      all_places.push_back(kernels::place_in_cache(part.pages, position));
    }
    segments.lengths.push_back(narrow<int32_t>(part.tokens.size()));
    sequence_lengths_.push_back(part.length);
    cached.push_back({part.pages, end});
  }
  tokens = kernels::upload(all_tokens, device);
  positions = kernels::upload(all_positions, device);
  cache_places = kernels::upload(all_places, device);
  sequences.emplace(cached, device);
  lay_out_segments(device);
}

MicroBatch::MicroBatch(at::Tensor last_tokens, const kernels::Pages& where,
                       at::Tensor places_in_cache, KeyValueCache& into)
    : tokens(std::move(last_tokens)),
      positions(where.positions),
      cache(&into),
      cache_places(std::move(places_in_cache)),
      pages(where) {}

void MicroBatch::lay_out_segments(at::Device device) {
  std::vector<int32_t> offsets(segments.lengths.size() + 1);
  std::partial_sum(segments.lengths.begin(), segments.lengths.end(), offsets.begin() + 1);
  segments.offsets = kernels::upload(offsets, device);
}

template <class T>
std::vector<T> MicroBatch::own_part(std::vector<T> all, T filler) const {
  if (group == nullptr) return all;
  all.resize(all.size() + filler_, filler);
  const int64_t each = std::ssize(all) / group->size();
  const auto first = all.begin() + (group->member() * each);
  return {first, first + each};
}

MicroBatch MicroBatch::slice(int64_t first, int64_t count) const {
  MicroBatch part = *this;
  for (at::Tensor* tensor : {&part.tokens, &part.targets, &part.positions, &part.token_ids_}) {
    if (tensor->defined()) *tensor = tensor->slice(0, first, first + count);
  }
  return part;
}

kernels::Dropout MicroBatch::dropout(std::string_view name, float probability) const {
  if (!key_) return {};
  return {probability, key_->with(name), token_ids_};
}

kernels::Dropout MicroBatch::attention_dropout(std::string_view name, float probability) const {
  kernels::Dropout mask = dropout(name, probability);
  mask.token_ids = all_token_ids_;
  return mask;
}

at::Tensor MicroBatch::in_sequences_beyond(int64_t limit) const {
  const auto [found, is_new] = beyond_.try_emplace(limit);
  if (is_new && pages) {
    found->second = positions.ge(limit).to(at::kInt);
  } else if (is_new && std::ranges::max(sequence_lengths_) > limit) {
    std::vector<int32_t> flags;
    for (size_t i = 0; i < sequence_lengths_.size(); ++i) {
      flags.insert(flags.end(), segments.lengths[i], sequence_lengths_[i] > limit ? 1 : 0);
    }
    found->second = kernels::upload(own_part(std::move(flags), 0), tokens.device());
  }
  return found->second;
}

std::vector<float> MicroBatch::of_all_tokens(const at::Tensor& own) const {
  std::vector<float> all = kernels::download<float>(group != nullptr ? group->join(own) : own);
  all.resize(all.size() - filler_);
  return all;
}

at::Tensor MicroBatch::of_own_tokens(std::vector<float> all) const {
  return kernels::upload(own_part(std::move(all), 0.0F), tokens.device());
}

}  // namespace sluice::nn
