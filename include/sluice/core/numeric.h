// Small arithmetic that host code and CUDA kernels share.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define SLUICE_HOST_DEVICE __host__ __device__
#else
#define SLUICE_HOST_DEVICE
#endif

namespace sluice {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

// An fp8 GEMM's rows have multiples of this many elements.
inline constexpr int64_t kFp8Alignment = 16;

// Generation keeps keys and values in pages of this many tokens.
inline constexpr int kPageTokens = 16;

// The target of a token that is not trained; transformers uses the same value.
inline constexpr int32_t kUntrained = -100;

SLUICE_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

SLUICE_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::bit_cast, which kernels (C++17) do not have.
template <class To, class From>
SLUICE_HOST_DEVICE To from_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

SLUICE_HOST_DEVICE inline float widen_bf16(uint16_t bits) {
  return from_bits<float>(uint32_t{bits} << 16U);
}

// To nearest, ties to even, as PyTorch rounds. A NaN stays one.
SLUICE_HOST_DEVICE inline uint16_t round_to_bf16(float value) {
  const auto bits = from_bits<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

}  // namespace sluice
