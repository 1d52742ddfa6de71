#include "src/generate/token_choice.h"

#include <algorithm>
#include <iterator>

#include "src/kernels/tensor.h"

namespace sluice::generate {
namespace {

using Ids = std::vector<int64_t>;

Ids banned_after(const History& history, const SamplingConfig& config) {
  const std::span<const int32_t> tokens = history.tokens;
  const int64_t prompt_length = history.prompt_length;
  const int64_t length = std::ssize(tokens);
  const auto ends_with = [&](auto start) {
    return std::ssize(start) <= length && std::ranges::equal(start, tokens.last(start.size()));
  };
  Ids banned = length == prompt_length ? config.begin_suppress_tokens : Ids();
  if (length < std::max(config.min_length, prompt_length + config.min_new_tokens)) {
    std::ranges::copy(config.stop_tokens, std::back_inserter(banned));
  }
  for (const Ids& word : config.bad_words) {
    if (ends_with(std::span(word).first(word.size() - 1))) banned.push_back(word.back());
  }
  const int64_t size = config.no_repeat_ngram_size;
  for (int64_t at = 0; size > 0 && at + size <= length; ++at) {
    if (ends_with(tokens.subspan(at, size - 1))) banned.push_back(tokens[at + size - 1]);
  }
  return banned;
}

// Rows of one length, filled up with `filler` or else with their own first. Undefined if empty.
at::Tensor upload_rows(const std::vector<Ids>& rows, std::optional<int64_t> filler,
                       at::Device device) {
  const size_t width = rows.empty() ? 0 : std::ranges::max(rows, {}, &Ids::size).size();
  if (width == 0) return {};
  Ids all;
  for (const Ids& row : rows) {
    all.insert(all.end(), row.begin(), row.end());
    all.insert(all.end(), width - row.size(), filler ? *filler : row[0]);
  }
  return kernels::upload(all, device).view({std::ssize(rows), -1});
}

}  // namespace

bool has_fixed_rules(const History& history, const SamplingConfig& config) {
  return config.repetition_penalty == 1 && config.no_repeat_ngram_size == 0 &&
         config.bad_words.empty() && banned_after(history, config).empty();
}

void TokenChoice::ask(int64_t after, const History& history) {
  places_.push_back(after);
  for (int64_t step = 0; step < steps_; ++step) {
    const uint64_t bits = history.key.bits(history.tokens.size() + step);
    uniform_.push_back(static_cast<double>(bits >> 24U) * 0x1p-40);
  }
  Ids& banned = banned_.emplace_back(banned_after(history, config_));
  std::erase_if(banned, [&](int64_t id) { return id >= vocabulary_; });
  if (config_.repetition_penalty != 1)
    repeated_.emplace_back(history.tokens.begin(), history.tokens.end());
}

std::optional<runtime::Draw> TokenChoice::on(at::Device device) const {
  if (places_.empty()) return std::nullopt;
  const bool suppresses = !config_.suppress_tokens.empty();
  const kernels::Sampling sampling{
      .repeated = upload_rows(repeated_, std::nullopt, device),
      .repetition_penalty = config_.repetition_penalty,
      .banned = upload_rows(banned_, vocabulary_, device),
      .suppressed = suppresses ? kernels::upload(config_.suppress_tokens, device) : at::Tensor(),
      .temperature = config_.temperature,
      .top_k = config_.top_k,
      .top_p = config_.top_p,
      .min_p = config_.min_p};
  return {{kernels::upload(places_, device), sampling, kernels::upload(uniform_, device)}};
}

}  // namespace sluice::generate
