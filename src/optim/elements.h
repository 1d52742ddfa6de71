// Single elements of this layer's arrays, for host code and CUDA kernels alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "sluice/core/buffer.h"
#include "sluice/core/numeric.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace sluice::optim {

using Bf16 = uint16_t;          // its bits
enum class Fp16 : uint16_t {};  // likewise, as a type of its own

// remainder_dtype(), for types. Under fp32 there are no such elements.
template <class Weight>
using Remainder = std::conditional_t<std::is_same_v<Weight, Fp16>, float, int16_t>;

constexpr bool is_fp32_or_bf16(DType dtype) {
  return dtype == DType::kFp32 || dtype == DType::kBf16;
}

// Calls `function` with a value of the type that holds `dtype`, which is fp32 or bf16.
template <class Function>
auto with_element_type(DType dtype, const Function& function) {
  return dtype == DType::kFp32 ? function(float{}) : function(Bf16{});
}

SLUICE_HOST_DEVICE inline float widen(float value) { return value; }
SLUICE_HOST_DEVICE inline float widen(Bf16 value) { return widen_bf16(value); }

// Rounding some NaNs' bits would make an infinity or a zero of them. It leaves this one a NaN.
inline float tame_nan(float value) {
  return std::isnan(value) ? std::numeric_limits<float>::quiet_NaN() : value;
}

// The master of the parameter at `index`, as state.h defines it.

SLUICE_HOST_DEVICE inline float load_master(const float* weights, const int16_t* /*remainder*/,
                                            int64_t index) {
  return weights[index];
}

SLUICE_HOST_DEVICE inline float load_master(const Bf16* weights, const int16_t* remainder,
                                            int64_t index) {
  const auto signed_rest = static_cast<uint32_t>(int32_t{remainder[index]});
  return from_bits<float>((uint32_t{weights[index]} << 16U) + signed_rest);
}

SLUICE_HOST_DEVICE inline float load_master(const Fp16* /*weights*/, const float* remainder,
                                            int64_t index) {
  return remainder[index];
}

SLUICE_HOST_DEVICE inline void store_master(float master, float* weights, int16_t* /*remainder*/,
                                            int64_t index) {
  weights[index] = master;
}

SLUICE_HOST_DEVICE inline void store_master(float master, Bf16* weights, int16_t* remainder,
                                            int64_t index) {
  const auto bits = from_bits<uint32_t>(master);
  weights[index] = static_cast<Bf16>((bits + 0x8000U) >> 16U);
  remainder[index] = static_cast<int16_t>(bits);
}

SLUICE_HOST_DEVICE inline void store_master(float master, Fp16* weights, float* remainder,
                                            int64_t index) {
  remainder[index] = master;
#ifdef __CUDA_ARCH__
  weights[index] = Fp16{__half_as_ushort(__float2half_rn(master))};
#else
  convert({weights + index, 1, DType::kFp16}, {&master, 1, DType::kFp32});
#endif
}

}  // namespace sluice::optim
