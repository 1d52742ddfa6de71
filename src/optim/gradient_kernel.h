// What the SIMD and the CUDA fold share: the rule, for one element.
#pragma once

#include "sluice/core/numeric.h"
#include "sluice/core/stream.h"
#include "src/optim/elements.h"
#include "src/optim/gradient.h"

namespace sluice {

enum class FoldMode : uint8_t {
  kMeasure,  // the part is the sum already, so nothing is written
  kAssign,
  kAdd,
};

constexpr FoldMode mode_of(const GradientFold& fold) {
  if (fold.add) return FoldMode::kAdd;
  return fold.sum.data == fold.part.data ? FoldMode::kMeasure : FoldMode::kAssign;
}

// Folds `part` into `sum`, and returns the value stored there.
SLUICE_HOST_DEVICE inline float fold_element(FoldMode mode, float part, float& sum) {
  const float value = mode == FoldMode::kAdd ? sum + part : part;
  if (mode != FoldMode::kMeasure) sum = value;
  return value;
}

SLUICE_HOST_DEVICE inline float fold_element(FoldMode /*mode*/, float part, Bf16& sum) {
  sum = round_to_bf16(part);
  return widen(sum);
}

// Exact, and finite if `value` is.
SLUICE_HOST_DEVICE inline double square(float value) { return double{value} * value; }

// Runs on the calling thread, with the best instruction set that the CPU has. Returns the sum of
// squares instead of adding it to `fold.squares`.
double fold_gradient_simd(const GradientFold& fold);
// Only in builds with SLUICE_WITH_CUDA.
void fold_gradient_cuda(const GradientFold& fold, Stream& stream);

}  // namespace sluice
