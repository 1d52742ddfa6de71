// What the SIMD and the CUDA update share: the formula, for one parameter.
//
// Same bits everywhere
//
// update_element() is the definition. CUDA runs it as it is, and so do the CPU's tails; the SIMD
// loop mirrors it line by line. Each operation is a correctly rounded IEEE one, the multiply-adds
// are spelled out, and the compilers are told to fuse no others and to keep denormals.
#pragma once

#include <cmath>
#include <cstdint>

#include "sluice/core/numeric.h"
#include "sluice/core/stream.h"
#include "src/optim/adam.h"
#include "src/optim/elements.h"

namespace sluice::optim {

// Both kinds of weight decay in one form, so that no loop branches. The default is no decay.
struct Decay {
  float l2 = 0;      // Adam: the share of the weight that is added to the gradient
  float shrink = 1;  // AdamW: the factor on the weight
};

// A step's scalars: worked out in double, and rounded once.
struct AdamScalars {
  float gradient_scale;
  float beta1, one_minus_beta1;
  float beta2, one_minus_beta2;
  float root_correction;  // 1 / sqrt(1 - beta2^t)
  float eps;
  float step_size;  // -lr / (1 - beta1^t)
  Decay decay;
};

template <class Weight, class Gradient>
struct AdamArrays {
  Weight* weights;
  Remainder<Weight>* remainder;  // unused under fp32
  float* first_moment;
  float* second_moment;
  const Gradient* gradient;
};

// Calls `function` with `slices` as AdamArrays of their element types.
template <class Function>
void with_arrays(const AdamSlices& slices, const Function& function) {
  const auto call = [&](auto weight, auto gradient) {
    using Weight = decltype(weight);
    using Gradient = decltype(gradient);
    function(AdamArrays<Weight, Gradient>{
        slices.weights.as<Weight>(), slices.remainder.as<Remainder<Weight>>(),
        slices.first_moment.as<float>(), slices.second_moment.as<float>(),
        slices.gradient.as<Gradient>()});
  };
  if (slices.weights.dtype == DType::kFp16) return call(Fp16{}, float{});
  with_element_type(slices.weights.dtype, [&](auto weight) {
    with_element_type(slices.gradient.dtype, [&](auto gradient) { call(weight, gradient); });
  });
}

template <class Weight, class Gradient>
SLUICE_HOST_DEVICE void update_element(const AdamScalars& k, Decay decay,
                                       const AdamArrays<Weight, Gradient>& arrays, int64_t i) {
  const float w = load_master(arrays.weights, arrays.remainder, i);
  const float g = fmaf(decay.l2, w, widen(arrays.gradient[i]) * k.gradient_scale);
  const float m = fmaf(k.beta1, arrays.first_moment[i], k.one_minus_beta1 * g);
  const float v = fmaf(k.beta2, arrays.second_moment[i], k.one_minus_beta2 * g * g);
  const float direction = m / fmaf(sqrtf(v), k.root_correction, k.eps);
  store_master(fmaf(k.step_size, direction, w * decay.shrink), arrays.weights, arrays.remainder, i);
  arrays.first_moment[i] = m;
  arrays.second_moment[i] = v;
}

// Runs on the calling thread, with the best instruction set that the CPU has.
void adam_update_simd(const AdamScalars& scalars, const AdamSlices& slices);
// Only in builds with SLUICE_WITH_CUDA.
void adam_update_cuda(const AdamScalars& scalars, const AdamSlices& slices, Stream& stream);

}  // namespace sluice::optim
