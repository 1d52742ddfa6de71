// What the SIMD and the CUDA accumulation share: the rule, for one element.
#pragma once

#include "sluice/core/numeric.h"
#include "sluice/core/stream.h"
#include "src/optim/elements.h"
#include "src/optim/gradient.h"

namespace sluice::optim {

enum class AccumulateMode : uint8_t {
  kMeasure,  // the part is the sum already, so nothing is written
  kAssign,
  kAdd,
};

constexpr AccumulateMode mode_of(const GradientAccumulation& work) {
  if (work.add) return AccumulateMode::kAdd;
  return work.sum.data == work.part.data ? AccumulateMode::kMeasure : AccumulateMode::kAssign;
}

// Accumulates `part` into `sum`, and returns the value stored there.
SLUICE_HOST_DEVICE inline float accumulate_element(AccumulateMode mode, float part, float& sum) {
  const float value = mode == AccumulateMode::kAdd ? sum + part : part;
  if (mode != AccumulateMode::kMeasure) sum = value;
  return value;
}

SLUICE_HOST_DEVICE inline float accumulate_element(AccumulateMode /*mode*/, float part, Bf16& sum) {
  sum = round_to_bf16(part);
  return widen(sum);
}

// Exact, and finite if `value` is.
SLUICE_HOST_DEVICE inline double square(float value) { return double{value} * value; }

// Runs on the calling thread, with the best instruction set that the CPU has. Returns the squared
// norm instead of adding it to `work.squared_norm`.
double accumulate_gradient_simd(const GradientAccumulation& work);
// Only in builds with SLUICE_WITH_CUDA.
void accumulate_gradient_cuda(const GradientAccumulation& work, Stream& stream);

}  // namespace sluice::optim
