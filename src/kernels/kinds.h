// The operators' variants, for code that does not use LibTorch.
#pragma once

#include <cstdint>

namespace sluice::kernels {

enum class NormKind : uint8_t {
  kRms,
  kOffsetRms,  // its gain is 1 + weight
  kLayer,
};

enum class Activation : uint8_t {
  kSwiGlu,     // silu(gate) * up, where a row is the gate followed by up
  kGeGluTanh,  // likewise, with the next in place of silu
  kGeluTanh,   // GPT-2's approximation
  kGelu,
};

constexpr bool is_gated(Activation kind) {
  return kind == Activation::kSwiGlu || kind == Activation::kGeGluTanh;
}
constexpr int inputs_per_output(Activation kind) { return is_gated(kind) ? 2 : 1; }

// How a router chooses a token's experts, and weighs them.
struct RoutingRule {
  static constexpr int kMaxExperts = 512;
  static constexpr int kMaxChosen = 32;  // and groups
  enum class Score : uint8_t { kSoftmax, kSigmoid };

  int experts = 0;
  int chosen = 0;  // for each token: those with the highest scores, and the first among equals
  Score score = Score::kSoftmax;
  bool normalizes = false;  // the chosen scores, to a sum of 1
  float scale = 1;          // of the weights, after that
  // Experts form equal groups, and only the best of those count. A group's merit is the sum of its
  // two highest scores.
  int groups = 1;
  int chosen_groups = 1;
};

// An expert's activation.
enum class Gating : uint8_t {
  kSwiGlu,
  // gpt-oss's: g * sigmoid(1.702 g) * (u + 1), where g is at most 7 and u within 7 of zero. Their
  // columns alternate.
  kClamped,
};
inline constexpr float kClampedSlope = 1.702F;
inline constexpr float kClampedLimit = 7;

// What is drawn from logits that are not finite.
inline constexpr int32_t kNoToken = -1;

enum class Fp8Format : uint8_t {
  kE4M3,  // for weights and activations
  kE5M2,  // for gradients, which spread further
};

// The hardware sums along the rows of both factors, so each product needs its own form of them.
struct Fp8Forms {
  Fp8Format format = Fp8Format::kE4M3;
  bool straight = false;
  bool transposed = false;

  bool any() const { return straight || transposed; }
};

}  // namespace sluice::kernels
