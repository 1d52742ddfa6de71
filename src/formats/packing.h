// How quantized weights are kept in memory. A value is an entry of a table, times a scale.
//
// Every format is held in blocks of 128 values that carry their own scales. So a shard, or any
// other run of whole blocks, is one range of bytes that can be expanded by itself.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "sluice/core/buffer.h"
#include "sluice/core/numeric.h"

namespace sluice::formats {

enum class Packing : uint8_t {
  kNf4,    // bitsandbytes': a scale for each 64 values
  kFp8,    // E4M3, with a scale for each 128 rows of 128 columns, or for the whole matrix
  kMxfp4,  // E2M1, with a power of two for each 32 values. A matrix is packed as its transpose.
};
constexpr auto enum_names(Packing /*tag*/) { return std::array{"nf4", "fp8", "mxfp4"}; }

inline constexpr int kBlockValues = 128;
inline constexpr int kFp8ScaleRows = 128;

// What each code stands for.
struct CodeTable {
  static constexpr int kSize = 256;
  float values[kSize];  // NOLINT(modernize-avoid-c-arrays): kernels have no std::array

  constexpr float operator[](int code) const { return values[code]; }
};
const CodeTable& code_table(Packing packing);

// Of two codes in a byte, the first has the low bits.
template <int kCodeBits, class Scale, int kScales>
struct PackedBlock {
  static constexpr int kBits = kCodeBits;
  static constexpr int kValuesPerScale = kBlockValues / kScales;

  // NOLINTBEGIN(modernize-avoid-c-arrays): kernels have no std::array
  uint8_t codes[kBlockValues * kCodeBits / 8];
  Scale scales[kScales];
  // NOLINTEND(modernize-avoid-c-arrays)

  SLUICE_HOST_DEVICE int code(int i) const {
    return kCodeBits == 8 ? codes[i] : (codes[i / 2] >> (i % 2 * 4)) & 15;
  }
  SLUICE_HOST_DEVICE float scale(int i) const { return widen(scales[i / kValuesPerScale]); }

 private:
  SLUICE_HOST_DEVICE static float widen(float scale) { return scale; }
  // 2^(exponent - 127), of which the least is subnormal.
  SLUICE_HOST_DEVICE static float widen(uint8_t exponent) {
    const uint32_t bits = exponent > 0 ? uint32_t{exponent} << 23U : 1U << 22U;
    float scale = 0;
    std::memcpy(&scale, &bits, sizeof scale);
    return scale;
  }
};
using Nf4Block = PackedBlock<4, float, 2>;
using Fp8Block = PackedBlock<8, float, 1>;
using Mxfp4Block = PackedBlock<4, uint8_t, 4>;

// Calls `visit` with a block of that packing's type.
template <class Visit>
constexpr auto with_block_type(Packing packing, Visit visit) {
  if (packing == Packing::kNf4) return visit(Nf4Block{});
  return packing == Packing::kFp8 ? visit(Fp8Block{}) : visit(Mxfp4Block{});
}

constexpr int64_t block_bytes(Packing packing) {
  return with_block_type(packing, [](auto block) { return int64_t{sizeof block}; });
}
// Of whole blocks.
constexpr int64_t packed_bytes(Packing packing, int64_t values) {
  return values / kBlockValues * block_bytes(packing);
}

// Both work in host memory, between whole blocks and their fp32 values. Packing rounds as the
// format's own library does. For FP8 the values are one band of up to kFp8ScaleRows rows of that
// many `columns`.
void expand(Packing packing, Buffer blocks, Buffer values);
void pack(Packing packing, Buffer values, int64_t columns, Buffer blocks);

}  // namespace sluice::formats
