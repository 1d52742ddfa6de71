// What the kernels share: 16-byte accesses, block reductions, and dispatch on the element type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/cuda_device.h"
#include "core/pack.h"
#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/kernels/cuda/launch.h"

namespace sluice::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;

// A pack that is computed on as floats, whatever it holds.
template <class T, int N>
struct FloatPack : Pack<T, N> {
  __device__ float operator[](int i) const { return static_cast<float>(this->values[i]); }
  __device__ void set(int i, float value) { this->values[i] = static_cast<T>(value); }
};

// Calls `launch` with a FloatPack of `dtype`: a 16-byte one if that divides all of `counts` and
// `addresses`, else a single element.
template <class Launch>
void with_pack(DType dtype, std::initializer_list<int64_t> counts,
               std::initializer_list<const void*> addresses, Launch launch) {
  uint64_t bits = 0;
  for (const int64_t count : counts) bits |= count * size_of(dtype);
  for (const void* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  const bool wide = bits % 16 == 0;
  if (dtype == DType::kBf16) {
    wide ? launch(FloatPack<__nv_bfloat16, 8>{}) : launch(FloatPack<__nv_bfloat16, 1>{});
  } else if (dtype == DType::kFp16) {
    wide ? launch(FloatPack<__half, 8>{}) : launch(FloatPack<__half, 1>{});
  } else {
    check(dtype == DType::kFp32, "no kernel takes ", name_of(dtype));
    wide ? launch(FloatPack<float, 4>{}) : launch(FloatPack<float, 1>{});
  }
}

// For kernels that give each row a block: whole warps, no more than the row can use.
inline unsigned threads_for(int64_t packs, int64_t most = kBlock) {
  return static_cast<unsigned>(std::min(round_up(packs, kWarp), most));
}

// Both combine one value from each thread, always in the same order. Every thread of the warp, or
// of the block of whole warps, must call it, and gets the result.
template <class Combine>
__device__ float reduce_warp(float value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

template <class Combine>
__device__ float reduce_block(float value, Combine combine) {
  __shared__ float of_warp[kWarp];
  value = reduce_warp(value, combine);
  if (blockDim.x == kWarp) return value;
  __syncthreads();  // the previous reduction has been read
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

// Within 2e-7 of tanh(x), which is all that a soft cap needs, at the cost of two instructions.
__device__ inline float fast_tanh(float x) { return 1 - __fdividef(2, 1 + __expf(2 * x)); }

__device__ inline float sum_block(float value) {
  return reduce_block(value, [](float a, float b) { return a + b; });
}

__device__ inline float max_block(float value) {
  return reduce_block(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace sluice::kernels::cuda
