#include "src/formats/packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "sluice/core/error.h"

namespace sluice::formats {
namespace {

constexpr CodeTable kNf4Values{
    {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
     -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
     0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
     0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F}};
constexpr CodeTable kE2m1Values{{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6}};
constexpr float kLargestE4m3 = 448;

CodeTable e4m3_values() {
  CodeTable table{};
  for (int code = 0; code < 128; ++code) {
    const int exponent = code / 8;
    const auto digits = static_cast<float>((code % 8) + (exponent > 0 ? 8 : 0));
    table.values[code] = code == 127 ? NAN : std::ldexp(digits, std::max(exponent, 1) - 10);
    table.values[code + 128] = -table[code];
  }
  return table;
}

// To nearest, with ties to even. Adding a large number makes the hardware do that for subnormals.
uint8_t to_e4m3(float value) {
  const float size = std::min(std::abs(value), kLargestE4m3);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14F) & 15U;
  const uint32_t normal = ((bits + 0x7FFFFU + ((bits >> 20U) & 1U)) >> 20U) - (120U << 3U);
  return static_cast<uint8_t>((size < 0x1p-6F ? subnormal : normal) |
                              (std::signbit(value) ? 128U : 0U));
}

// Of the nearest among the first `kCount` entries, which ascend.
template <int kCount>
int nearest_code(const CodeTable& table, float value) {
  int code = 0;
#pragma GCC unroll 16
  for (int i = 1; i < kCount; ++i) code += value > (table[i - 1] + table[i]) / 2 ? 1 : 0;
  return code;
}

// It is not finite if any of them is not.
float peak_of(std::span<const float> values) {
  uint32_t peak = 0;
  for (const float value : values) peak = std::max(peak, std::bit_cast<uint32_t>(std::abs(value)));
  return std::bit_cast<float>(peak);
}

template <class Block, class Encode>
void set_codes(Block& block, int group, std::span<const float> values, Encode encode) {
  std::array<int, Block::kValuesPerScale> codes{};
  std::ranges::transform(values.first(codes.size()), codes.begin(), encode);
  uint8_t* to = &block.codes[group * codes.size() / 2];
  for (size_t i = 0; i < codes.size(); i += 2) {
    *to++ = static_cast<uint8_t>(codes[i] + (16 * codes[i + 1]));
  }
}

void pack_group(Nf4Block& block, int group, std::span<const float> values) {
  block.scales[group] = peak_of(values);
  const float factor = 1 / std::max(block.scales[group], 1e-38F);
  set_codes(block, group, values,
            [factor](float x) { return nearest_code<16>(kNf4Values, x * factor); });
}

void pack_group(Mxfp4Block& block, int group, std::span<const float> values) {
  const int exponent = std::clamp(std::ilogb(peak_of(values)), -124, 127) - 2;
  block.scales[group] = static_cast<uint8_t>(exponent + 127);
  const float factor = std::ldexp(1.0F, -exponent);
  set_codes(block, group, values, [factor](float x) {
    return nearest_code<8>(kE2m1Values, std::abs(x) * factor) + (x < 0 ? 8 : 0);
  });
}

template <class Block>
void pack_groups(std::span<const float> values, Block* blocks) {
  for (size_t at = 0; at < values.size(); at += Block::kValuesPerScale) {
    pack_group(blocks[at / kBlockValues], narrow<int>(at % kBlockValues / Block::kValuesPerScale),
               values.subspan(at, Block::kValuesPerScale));
  }
}

void pack_fp8_band(std::span<const float> values, size_t columns, Fp8Block* blocks) {
  check(columns % kBlockValues == 0 && values.size() % columns == 0, "a band splits a block");
  for (size_t column = 0; column < columns; column += kBlockValues) {
    std::array<float, kFp8ScaleRows> peaks{};
    for (size_t at = column; at < values.size(); at += columns) {
      peaks.at(at / columns) = peak_of(values.subspan(at, kBlockValues));
    }
    const float peak = peak_of(peaks);
    const float factor = peak == 0 ? 1 : 1 / peak * kLargestE4m3;
    for (size_t at = column; at < values.size(); at += columns) {
      Fp8Block& block = blocks[at / kBlockValues];
      block.scales[0] = 1 / factor;
      std::ranges::transform(values.subspan(at, kBlockValues), block.codes,
                             [factor](float x) { return to_e4m3(x * factor); });
    }
  }
}

void check_sizes(Packing packing, Buffer blocks, Buffer values) {
  check(values.dtype == DType::kFp32 && values.elements % kBlockValues == 0 &&
            blocks.bytes() == packed_bytes(packing, values.elements),
        blocks.bytes(), " bytes of ", name_of(packing), " for ", values.elements, " values");
}

}  // namespace

const CodeTable& code_table(Packing packing) {
  static const CodeTable e4m3 = e4m3_values();
  if (packing == Packing::kFp8) return e4m3;
  return packing == Packing::kNf4 ? kNf4Values : kE2m1Values;
}

void expand(Packing packing, Buffer blocks, Buffer values) {
  check_sizes(packing, blocks, values);
  const CodeTable& table = code_table(packing);
  with_block_type(packing, [&]<class Block>(Block /*tag*/) {
    auto* to = values.as<float>();
    for (const Block& block : std::span(blocks.as<const Block>(), values.elements / kBlockValues)) {
      for (int i = 0; i < kBlockValues; ++i) *to++ = table[block.code(i)] * block.scale(i);
    }
  });
}

void pack(Packing packing, Buffer values, int64_t columns, Buffer blocks) {
  check_sizes(packing, blocks, values);
  const std::span all(values.as<const float>(), values.elements);
  if (packing == Packing::kNf4) pack_groups(all, blocks.as<Nf4Block>());
  if (packing == Packing::kMxfp4) pack_groups(all, blocks.as<Mxfp4Block>());
  if (packing == Packing::kFp8) pack_fp8_band(all, columns, blocks.as<Fp8Block>());
}

}  // namespace sluice::formats
