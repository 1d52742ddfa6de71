// Rounds a matrix to fp8 as it is made, in the three passes that fp8_scale.h explains.
//
// The matrix comes from a Source. Its rows have `Source::kParts` parts side by side, each of
// `source.packs` Values, and `source(row, i)` makes pack i of every part.
#pragma once

#include <cuda_fp8.h>

#include "src/kernels/cuda/pack.cuh"
#include "src/kernels/fp8_scale.h"

namespace sluice::kernels::cuda::rounding {

// A block takes a square tile of each part, and a thread a square patch of that, which it
// transposes in registers.
inline constexpr int kPatch = 8;
inline constexpr int kPatches = 16;  // along a tile's side
inline constexpr int kTile = kPatch * kPatches;
inline constexpr int kTileThreads = kPatches * kPatches;

using Values = FloatPack<__nv_bfloat16, kPatch>;
using Codes = Pack<__nv_fp8_storage_t, kPatch>;

struct Target {
  int64_t rows;
  Codes* straight;
  Codes* transposed;
  float* scale;
  Fp8Peaks* peaks;
};

// The largest magnitude that a thread has seen. As bits, among which a NaN is larger than any.
struct Peak {
  unsigned bits = 0;

  __device__ void add(const Values& values) {
#pragma unroll
    for (int j = 0; j < kPatch; ++j) bits = max(bits, __float_as_uint(values[j]) & 0x7FFFFFFFU);
  }

  // For the whole block at once: many atomics on one address would take longer than the sample.
  __device__ void raise(float* peak) const {
    const float highest = reduce_block(__uint_as_float(bits), [](float a, float b) {
      return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
    });
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<unsigned*>(peak), __float_as_uint(highest));
  }
};

template <Fp8Format kFormat>
__device__ Codes encode(const Values& values, float factor) {
  Pack<__nv_fp8x2_storage_t, kPatch / 2> pairs;
#pragma unroll
  for (int j = 0; j < kPatch / 2; ++j) {
    pairs[j] = __nv_cvt_float2_to_fp8x2({values[2 * j] * factor, values[2 * j + 1] * factor},
                                        __NV_SATFINITE,
                                        kFormat == Fp8Format::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  }
  return from_bits<Codes>(pairs);
}

// Patches change places in shared memory, so that a warp's stores are neighbours. The XOR spreads
// both the writes and the reads over all banks. `corner` is the tile's place in the result, which
// has `lines` more lines from there, and `length` more of its `pitch` packs in each.
__device__ inline void store_transposed(const Codes (&patch)[kPatch], Codes* corner, int64_t pitch,
                                        int lines, int64_t length) {
  __shared__ Codes tile[kTile][kPatches];
  const int x = threadIdx.x % kPatches;
  const int y = threadIdx.x / kPatches;
  __syncthreads();  // the previous tile has been read
#pragma unroll
  for (int c = 0; c < kPatch; ++c) {
    Codes column;
#pragma unroll
    for (int r = 0; r < kPatch; ++r) column[r] = patch[r][c];
    tile[x * kPatch + c][y ^ x] = column;
  }
  __syncthreads();
#pragma unroll
  for (int c = 0; c < kPatch; ++c) {
    const int line = y * kPatch + c;
    if (line < lines && x < length) corner[line * pitch + x] = tile[line][x ^ y];
  }
}

template <Fp8Format kFormat, class Source>
__device__ void round_tile(const Source& source, const Target& to, int index, float factor,
                           Peak& peak) {
  const int across = ceil_div(source.packs, kPatches);
  const int64_t first_row = int64_t{index / across} * kTile;
  const int first_pack = index % across * kPatches;
  const int64_t row = first_row + threadIdx.x / kPatches * kPatch;
  const int pack = first_pack + threadIdx.x % kPatches;

  // Past an edge this repeats the edge. With no branch between them, the loads overlap.
  Codes patches[Source::kParts][kPatch];
#pragma unroll
  for (int r = 0; r < kPatch; ++r) {
    const auto made = source(min(row + r, to.rows - 1), min(pack, source.packs - 1));
#pragma unroll
    for (int part = 0; part < Source::kParts; ++part) {
      peak.add(made[part]);
      patches[part][r] = encode<kFormat>(made[part], row + r < to.rows ? factor : 0);
    }
  }

  const int64_t pitch = round_up(to.rows, kFp8Alignment) / kPatch;
#pragma unroll
  for (int part = 0; part < Source::kParts; ++part) {
#pragma unroll
    for (int r = 0; r < kPatch; ++r) {
      if (to.straight != nullptr && row + r < to.rows && pack < source.packs) {
        to.straight[((row + r) * Source::kParts + part) * source.packs + pack] = patches[part][r];
      }
    }
    if (to.transposed == nullptr) continue;
    const int64_t first_line = (part * source.packs + first_pack) * kPatch;
    store_transposed(patches[part], to.transposed + first_line * pitch + first_row / kPatch, pitch,
                     (source.packs - first_pack) * kPatch, pitch - first_row / kPatch);
  }
}

// Block x takes the x-th sampled row.
template <class Source>
__global__ void sample_kernel(Source source, Target to) {
  const int64_t row = first_sampled_row(to.rows) + blockIdx.x * kFp8SampleStride;
  Peak peak;
#pragma unroll 2
  for (int pack = threadIdx.x; pack < source.packs; pack += blockDim.x) {
    const auto made = source(row, pack);
#pragma unroll
    for (int part = 0; part < Source::kParts; ++part) peak.add(made[part]);
  }
  peak.raise(&to.peaks->of_sample);
}

enum class Scale : uint8_t { kGiven, kGuessed, kCorrected };

// As many blocks on a multiprocessor as leave a thread the registers for its patches.
template <Fp8Format kFormat, class Source>
__global__ void __launch_bounds__(kTileThreads, Source::kParts == 1 ? 3 : 2)
    round_kernel(Source source, Target to, int tiles, Scale which) {
  float scale = which == Scale::kGiven ? *to.scale : guessed_scale(kFormat, to.peaks->of_sample);
  if (which == Scale::kCorrected) {
    const float guess = scale;
    scale = final_scale(kFormat, *to.peaks);
    if (blockIdx.x + threadIdx.x == 0) *to.scale = scale;
    if (scale == guess) return;
  }
  Peak peak;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    round_tile<kFormat>(source, to, tile, 1 / scale, peak);
  }
  if (which == Scale::kGuessed) peak.raise(&to.peaks->of_all);
}

template <Fp8Format kFormat, class Source>
void launch(const Source& source, const Fp8Result& result) {
  check(result.format == kFormat, "an operator was asked for the other fp8 format");
  // Most matrices need no correction, and the fewer its blocks, the sooner they have all seen that.
  constexpr int kCorrectingBlocks = 2 * 132;  // two on each of an H100's multiprocessors
  const Target to{result.rows, result.straight.as<Codes>(), result.transposed.as<Codes>(),
                  result.scale.as<float>(), result.peaks.as<Fp8Peaks>()};
  const int tiles = narrow<int>(ceil_div(to.rows, kTile) * ceil_div(source.packs, kPatches));
  const auto round = [&](Scale which, int blocks) {
    round_kernel<kFormat><<<blocks, kTileThreads, 0, current_stream()>>>(source, to, tiles, which);
  };
  if (to.peaks == nullptr) {
    round(Scale::kGiven, tiles);
  } else {
    sample_kernel<<<narrow<unsigned>(ceil_div(to.rows, kFp8SampleStride)),
                    threads_for(source.packs, 2 * kBlock), 0, current_stream()>>>(source, to);
    round(Scale::kGuessed, tiles);
    round(Scale::kCorrected, std::min(tiles, kCorrectingBlocks));
  }
  check_launch("rounding to fp8");
}

}  // namespace sluice::kernels::cuda::rounding
