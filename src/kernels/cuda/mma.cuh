// A warp's products on tensor cores, between tiles of 16-bit rows in shared memory.
#pragma once

#include <cfloat>
#include <type_traits>

#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {

// 16 rows of `kColumns` floats, spread over a warp. Of each 8 columns a thread holds two neighbours
// in its upper row, and then the same two in its lower row.
template <int kColumns>
struct WarpMatrix {
  float at[kColumns / 8][4] = {};

  static __device__ int row(int half) { return (threadIdx.x % kWarp) / 4 + 8 * half; }

  // Calls `visit(element, 0 in the upper row or 1 in the lower, column)`.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(at[group][i], i / 2, 8 * group + 2 * (threadIdx.x % 4) + i % 2);
    }
  }
};

// Combines the values of the four threads that share a row.
template <class Combine>
__device__ float reduce_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0U, value, 1));
  return combine(value, __shfl_xor_sync(~0U, value, 2));
}

// The softmax of a WarpMatrix's rows, whose columns come a few at a time.
struct OnlineSoftmax {
  float largest[2] = {-FLT_MAX, -FLT_MAX};
  float own_total[2] = {};  // this thread's part

  // Turns scores into weights relative to the largest so far, and rescales `sum` to that.
  template <int kColumns, int kWidth>
  __device__ void weigh(WarpMatrix<kColumns>& scores, WarpMatrix<kWidth>& sum) {
    float shrink[2] = {largest[0], largest[1]};
    scores.for_each([&](float score, int half, int /*column*/) {
      largest[half] = fmaxf(largest[half], score);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = reduce_row(largest[half], [](float a, float b) { return fmaxf(a, b); });
      shrink[half] = __expf(shrink[half] - largest[half]);
      own_total[half] *= shrink[half];
    }
    scores.for_each([&](float& score, int half, int /*column*/) {
      score = __expf(score - largest[half]);
      own_total[half] += score;
    });
    sum.for_each([&](float& value, int half, int /*column*/) { value *= shrink[half]; });
  }

  // Of a row's weights. The whole warp must call it.
  __device__ float total(int half) const {
    return reduce_row(own_total[half], [](float a, float b) { return a + b; });
  }
};

// Rows of `kWidth` elements in shared memory. The 16-byte chunks of each row are permuted, so that
// eight rows' chunks of the same columns lie in different banks.
template <int kWidth>
struct Tile {
  static constexpr int kChunks = kWidth / 8;
  uint4* chunks;

  __device__ uint4* at(int row, int chunk) const {
    return chunks + row * kChunks + (chunk ^ (row % 8));
  }

  // The block copies `rows` rows, and fills what lies beyond `real_rows` or `width` with zeros.
  template <class T>
  __device__ void load(int rows, const T* from, int64_t stride, int real_rows, int width) const {
    for (int i = threadIdx.x; i < rows * kChunks; i += blockDim.x) {
      const int row = i / kChunks;
      const int chunk = i % kChunks;
      const bool is_real = row < real_rows && 8 * chunk < width;
      const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(at(row, chunk)));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(is_real ? from + row * stride + 8 * chunk : from), "r"(is_real ? 16 : 0));
    }
  }

  // Four 8 x 8 matrices. Each eight threads of the warp name the rows of one.
  template <bool kTransposed>
  __device__ uint4 matrices(int row, int chunk) const {
    const auto from = static_cast<uint32_t>(__cvta_generic_to_shared(at(row, chunk)));
    uint4 to;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "r"(from));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "r"(from));
    }
    return to;
  }
};

// Returns when every thread's Tile::load() has arrived.
__device__ inline void await_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// sum [16 x 8] += a [16 x 16] times b [16 x 8]
template <class T>
__device__ void multiply_add(float (&sum)[4], uint4 a, uint32_t b_upper, uint32_t b_lower) {
#define SLUICE_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_upper), "r"(b_lower))
  if constexpr (std::is_same_v<T, __half>) {
    SLUICE_MMA("f16");
  } else {
    SLUICE_MMA("bf16");
  }
#undef SLUICE_MMA
}

template <class T>
__device__ uint32_t round_pair(float low, float high) {
  Pack<T, 2> pair{{static_cast<T>(low), static_cast<T>(high)}};
  uint32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  return bits;
}

// The dot products of 16 rows of `left`, from `first` on, with `kRows` rows of `right`.
template <class T, int kRows, int kWidth>
__device__ WarpMatrix<kRows> dot_products(Tile<kWidth> left, int first, Tile<kWidth> right) {
  const int lane = threadIdx.x % kWarp;
  WarpMatrix<kRows> result;
#pragma unroll
  for (int chunk = 0; chunk < kWidth / 8; chunk += 2) {
    const uint4 a = left.template matrices<false>(first + lane % 16, chunk + lane / 16);
#pragma unroll
    for (int group = 0; group < kRows / 8; group += 2) {
      const uint4 b =
          right.template matrices<false>(8 * (group + lane / 16) + lane % 8, chunk + lane / 8 % 2);
      multiply_add<T>(result.at[group], a, b.x, b.y);
      multiply_add<T>(result.at[group + 1], a, b.z, b.w);
    }
  }
  return result;
}

// sum += weights, rounded to T, times `rows`.
template <class T, int kRows, int kWidth>
__device__ void add_weighted_rows(WarpMatrix<kWidth>& sum, const WarpMatrix<kRows>& weights,
                                  Tile<kWidth> rows) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int group = 0; group < kRows / 8; group += 2) {
    const auto& left = weights.at[group];
    const auto& right = weights.at[group + 1];
    const uint4 a{round_pair<T>(left[0], left[1]), round_pair<T>(left[2], left[3]),
                  round_pair<T>(right[0], right[1]), round_pair<T>(right[2], right[3])};
#pragma unroll
    for (int chunk = 0; chunk < kWidth / 8; chunk += 2) {
      const uint4 b = rows.template matrices<true>(8 * group + lane % 16, chunk + lane / 16);
      multiply_add<T>(sum.at[chunk], a, b.x, b.y);
      multiply_add<T>(sum.at[chunk + 1], a, b.z, b.w);
    }
  }
}

}  // namespace sluice::kernels::cuda
