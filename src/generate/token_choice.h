#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "sluice/core/random.h"
#include "src/generate/config.h"
#include "src/runtime/layers.h"

namespace sluice::generate {

// A sequence so far.
struct History {
  std::span<const int32_t> tokens;
  int64_t prompt_length = 0;
  RandomKey key;  // with a token's position, it decides what is drawn
};

// Whether the rules for its next token hold for all later ones, whatever those will be.
bool has_fixed_rules(const History& history, const SamplingConfig& config);

// What a pass is to draw: the next `steps` tokens of some sequences. More than one needs fixed
// rules.
class TokenChoice {
 public:
  TokenChoice(int64_t vocabulary, const SamplingConfig& config, int64_t steps = 1)
      : vocabulary_(vocabulary), config_(config), steps_(steps) {}

  // For the sequence that ends at the pass's token `after`.
  void ask(int64_t after, const History& history);
  // Its uniform numbers are by sequence, and within that by step.
  std::optional<runtime::Draw> on(at::Device device) const;

 private:
  int64_t vocabulary_;
  const SamplingConfig& config_;
  int64_t steps_;
  std::vector<int64_t> places_;
  std::vector<double> uniform_;
  std::vector<std::vector<int64_t>> repeated_;
  std::vector<std::vector<int64_t>> banned_;
};

}  // namespace sluice::generate
