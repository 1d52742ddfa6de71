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
  static constexpr int kHeld = kColumns / 2;  // by a thread
  float at[kColumns / 8][4] = {};

  static __device__ int row(int half) { return (threadIdx.x % kWarp) / 4 + 8 * half; }

  // The thread's element i, and where that lies.
  __device__ float& operator[](int i) { return at[i / 4][i % 4]; }
  __device__ float operator[](int i) const { return at[i / 4][i % 4]; }
  static __device__ int half_of(int i) { return i / 2 % 2; }
  static __device__ int column_of(int i) { return 8 * (i / 4) + 2 * (threadIdx.x % 4) + i % 2; }

  // Calls `visit(element, 0 in the upper row or 1 in the lower, column)`.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit((*this)[i], half_of(i), column_of(i));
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
    return chunks + row * kChunks + (chunk ^ (row % 8 * min(kChunks, 8) / 8));
  }
  // `row` is a multiple of 8.
  __device__ Tile from(int row) const { return {chunks + row * kChunks}; }

  // Shares out the chunks of `rows` rows among the block. Calls `visit(the chunk, its place in
  // `matrix`, whether that lies within `real_rows` and `width`)`.
  template <class T, class Visit>
  __device__ void share_out(int rows, T* matrix, int64_t stride, int real_rows, int width,
                            Visit visit) const {
    const int chunk = threadIdx.x % kChunks;
    const int own = threadIdx.x / kChunks;
    const int step = blockDim.x / kChunks;
    T* place = matrix + own * stride + 8 * chunk;
    for (int first = 0; first < rows; first += step, place += step * stride) {
      const int row = first + own;
      if (row < rows) visit(at(row, chunk), place, row < real_rows && 8 * chunk < width);
    }
  }

  // The block copies `rows` rows, and fills what lies beyond `real_rows` or `width` with zeros.
  template <class T>
  __device__ void load(int rows, const T* from, int64_t stride, int real_rows, int width) const {
    share_out(rows, from, stride, real_rows, width,
              [&](uint4* chunk, const T* place, bool is_real) {
                const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(chunk));
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                             "l"(is_real ? place : from), "r"(is_real ? 16 : 0));
              });
  }

  // The block copies the real part back.
  template <class T>
  __device__ void store(int rows, T* to, int64_t stride, int real_rows, int width) const {
    share_out(rows, to, stride, real_rows, width, [](const uint4* chunk, T* place, bool is_real) {
      if (is_real) *reinterpret_cast<uint4*>(place) = *chunk;
    });
  }

  // A warp's 16 x 16 patch of the first rows.
  template <class T>
  __device__ WarpMatrix<16> read(int first_column) const {
    WarpMatrix<16> patch;
#pragma unroll
    for (int i = 0; i < patch.kHeld; i += 2) {
      const FloatPack<T, 2> both = pair<T>(first_column, i);
      patch[i] = both[0];
      patch[i + 1] = both[1];
    }
    return patch;
  }
  template <class T>
  __device__ void write(int first_column, const WarpMatrix<16>& patch) const {
#pragma unroll
    for (int i = 0; i < patch.kHeld; i += 2)
      pair<T>(first_column, i) = {{{static_cast<T>(patch[i]), static_cast<T>(patch[i + 1])}}};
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

  // The thread's elements i and i + 1 of a patch.
  template <class T>
  __device__ FloatPack<T, 2>& pair(int first_column, int i) const {
    uint4* chunk = at(WarpMatrix<16>::row(WarpMatrix<16>::half_of(i)), first_column / 8 + i / 4);
    return reinterpret_cast<FloatPack<T, 2>*>(chunk)[threadIdx.x % 4];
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

// sum += a [16 x 16] times the first 16 of `rows`.
template <class T, int kWidth>
__device__ void multiply_add(WarpMatrix<kWidth>& sum, uint4 a, Tile<kWidth> rows) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int chunk = 0; chunk < kWidth / 8; chunk += 2) {
    const uint4 b = rows.template matrices<true>(lane % 16, chunk + lane / 16);
    multiply_add<T>(sum.at[chunk], a, b.x, b.y);
    multiply_add<T>(sum.at[chunk + 1], a, b.z, b.w);
  }
}

// sum += weights, rounded to T, times `rows`.
template <class T, int kRows, int kWidth>
__device__ void add_weighted_rows(WarpMatrix<kWidth>& sum, const WarpMatrix<kRows>& weights,
                                  Tile<kWidth> rows) {
#pragma unroll
  for (int group = 0; group < kRows / 8; group += 2) {
    const auto& left = weights.at[group];
    const auto& right = weights.at[group + 1];
    const uint4 a{round_pair<T>(left[0], left[1]), round_pair<T>(left[2], left[3]),
                  round_pair<T>(right[0], right[1]), round_pair<T>(right[2], right[3])};
    multiply_add<T>(sum, a, rows.from(8 * group));
  }
}

// The first 16 rows of `left` times `right`.
template <class T, int kDepth, int kWidth>
__device__ WarpMatrix<kWidth> product(Tile<kDepth> left, Tile<kWidth> right) {
  const int lane = threadIdx.x % kWarp;
  WarpMatrix<kWidth> sum;
#pragma unroll
  for (int k = 0; k < kDepth; k += 16)
    multiply_add<T>(sum, left.template matrices<false>(lane % 16, k / 8 + lane / 16),
                    right.from(k));
  return sum;
}

// sum += 16 columns of `left`, transposed, times `right`. Both have `kRows` rows.
template <class T, int kRows, int kColumns, int kWidth>
__device__ void add_transposed_product(WarpMatrix<kWidth>& sum, Tile<kColumns> left,
                                       int first_column, Tile<kWidth> right) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int k = 0; k < kRows; k += 16) {
    const uint4 a = left.template matrices<true>(k + 8 * (lane / 16) + lane % 8,
                                                 first_column / 8 + lane / 8 % 2);
    multiply_add<T>(sum, a, right.from(k));
  }
}

}  // namespace sluice::kernels::cuda
