#include <cuda_fp8.h>

#include "sluice/kernels/cuda/pack.cuh"

namespace sluice::cuda {
namespace {

template <class P>
__global__ void peak_kernel(int64_t packs, const P* values, float* peak) {
  Peak own;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kBlock + threadIdx.x; i < packs;
       i += int64_t{gridDim.x} * kBlock) {
    const P pack = values[i];
    own.add(pack);
  }
  own.publish(peak);
}

// A block takes a square tile, and a thread a square patch of it, which it turns in registers.
constexpr int kPatch = 8;
constexpr int kPatches = 16;  // along a tile's side
constexpr int kTile = kPatch * kPatches;

using Values = FloatPack<__nv_bfloat16, kPatch>;
using Codes = Pack<__nv_fp8_storage_t, kPatch>;

template <Fp8Format kFormat>
__global__ void __launch_bounds__(kPatches* kPatches)
    round_kernel(int64_t rows, int64_t width, const Values* values, const float* peak,
                 Codes* straight, Codes* transposed, float* scale_out) {
  const float scale = fp8_scale(*peak, kFormat);
  if (blockIdx.x + blockIdx.y + threadIdx.x + threadIdx.y == 0) *scale_out = scale;
  const float factor = 1 / scale;
  const int64_t tile_row = int64_t{blockIdx.y} * kTile;
  const int64_t tile_column = int64_t{blockIdx.x} * kTile;
  const int64_t row = tile_row + threadIdx.y * kPatch;
  const int64_t column = tile_column + threadIdx.x * kPatch;
  const auto inside = [&](int r) { return row + r < rows && column < width; };
  const auto place = [&](int r) { return ((row + r) * width + column) / kPatch; };

  Values patch[kPatch];
#pragma unroll
  for (int r = 0; r < kPatch; ++r) patch[r] = inside(r) ? values[place(r)] : Values{};
  Codes turned[kPatch];
#pragma unroll
  for (int r = 0; r < kPatch; ++r) {
    Codes codes;
#pragma unroll
    for (int c = 0; c < kPatch; ++c) {
      codes[c] = turned[c][r] =
          __nv_cvt_float_to_fp8(patch[r][c] * factor, __NV_SATFINITE,
                                kFormat == Fp8Format::kE4M3 ? __NV_E4M3 : __NV_E5M2);
    }
    if (straight != nullptr && inside(r)) straight[place(r)] = codes;
  }
  if (transposed == nullptr) return;

  // Patches change places here, so that a warp's stores are neighbours too. The XOR spreads both
  // the writes and the reads over all banks.
  __shared__ Codes tile[kTile][kPatches];
#pragma unroll
  for (int c = 0; c < kPatch; ++c)
    tile[threadIdx.x * kPatch + c][threadIdx.y ^ threadIdx.x] = turned[c];
  __syncthreads();
  const int64_t padded = round_up(rows, kFp8Alignment);
  const int64_t along = tile_row + threadIdx.x * kPatch;
#pragma unroll
  for (int c = 0; c < kPatch; ++c) {
    const int line = threadIdx.y * kPatch + c;
    if (tile_column + line < width && along < padded) {
      transposed[((tile_column + line) * padded + along) / kPatch] =
          tile[line][threadIdx.x ^ threadIdx.y];
    }
  }
}

}  // namespace

void note_peak(Buffer values, Buffer peak) {
  constexpr int64_t kMaxBlocks = 2048;
  with_pack(values.dtype, {values.elements}, {values.data}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t packs = values.elements / P::kSize;
    const auto blocks = narrow<unsigned>(std::min(ceil_div(packs, kBlock), kMaxBlocks));
    peak_kernel<<<blocks, kBlock, 0, current_stream()>>>(packs, values.as<P>(), peak.as<float>());
  });
  check_launch("peak");
}

void round_to_fp8(Fp8Format format, int64_t width, Buffer values, Buffer peak, Buffer straight,
                  Buffer transposed, Buffer scale) {
  const int64_t rows = values.elements / width;
  const dim3 grid(narrow<unsigned>(ceil_div(width, kTile)),
                  narrow<unsigned>(ceil_div(rows, kTile)));
  const auto kernel =
      format == Fp8Format::kE4M3 ? round_kernel<Fp8Format::kE4M3> : round_kernel<Fp8Format::kE5M2>;
  kernel<<<grid, dim3(kPatches, kPatches), 0, current_stream()>>>(
      rows, width, values.as<Values>(), peak.as<float>(), straight.as<Codes>(),
      transposed.as<Codes>(), scale.as<float>());
  check_launch("rounding to fp8");
}

}  // namespace sluice::cuda
