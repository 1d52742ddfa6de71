// The settings of generation. No LibTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::generate {

struct SamplingConfig {
  static constexpr int64_t kMaxNewTokens = int64_t{1} << 24U;

  int64_t max_new_tokens = 256;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  std::vector<int64_t> suppress_tokens;
  std::vector<int64_t> stop_tokens;  // beside the model's own

  // These have no keys. A model's generation config gives them, under transformers' meanings.
  double min_p = 0;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  int64_t min_new_tokens = 0;
  int64_t min_length = 0;
  std::optional<int64_t> max_length;
  std::vector<int64_t> begin_suppress_tokens;
  std::vector<std::vector<int64_t>> bad_words;
  std::vector<std::string> stop_strings;

  void declare(Fields& fields, const std::string& section);
  // An InputError unless the model has those tokens.
  void validate(int64_t vocabulary) const;
};

// Prompts to complete at each evaluation.
struct SamplesConfig {
  std::vector<std::string> prompts;
  bool raw = false;
  SamplingConfig sampling{.max_new_tokens = 128, .temperature = 0};

  void declare(Fields& fields);
};

}  // namespace sluice::generate
