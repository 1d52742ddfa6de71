// An activation's function of one number, with its derivative.
#pragma once

#include "src/kernels/kinds.h"

namespace sluice::kernels::cuda {

struct Curve {
  float value;
  float slope;
};

// x * sigmoid(z), where z depends on x with slope dz.
__device__ inline Curve gated(float x, float z, float dz) {
  const float sigmoid = __fdividef(1, 1 + __expf(-z));
  return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * dz};
}

template <Activation kKind>
__device__ Curve curve(float x) {
  if constexpr (kKind == Activation::kSwiGlu) {
    return gated(x, x, 1);
  } else if constexpr (kKind == Activation::kGeluTanh || kKind == Activation::kGeGluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kScale = 1.5957691216F;  // 2 sqrt(2 / pi)
    constexpr float kCubic = 0.044715F;
    return gated(x, kScale * x * (1 + kCubic * x * x), kScale * (1 + 3 * kCubic * x * x));
  } else {
    constexpr float kPeak = 0.3989422804F;  // 1 / sqrt(2 pi)
    const float below = normcdff(x);
    return {x * below, below + x * kPeak * __expf(-x * x / 2)};
  }
}

}  // namespace sluice::kernels::cuda
