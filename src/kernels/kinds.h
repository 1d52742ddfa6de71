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
