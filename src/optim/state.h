// How optimizer.state stores a parameter's master and moments.
//
//          master                               each moment
//   fp32   exact: see below                     fp32
//   bf16   the bf16 weights alone               bf16
//   int8   bf16 weights and an 8-bit remainder  an 8-bit code, and a 16-bit scale for each group
//
// The last two are compact: compact_kernel.h has their arithmetic.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "sluice/core/buffer.h"
#include "sluice/optim/config.h"

namespace sluice::optim {

// Neighbouring elements that share a scale. Parameters and shards start at multiples of it.
inline constexpr int kGroupElements = 32;

// What is kept and saved of every parameter. Only a run that mixes its shadow weights saves the
// last, which is stored as an fp32 master is, whatever the format.
enum class StatePart : uint8_t { kMaster, kFirstMoment, kSecondMoment, kShadow };
constexpr auto enum_names(StatePart /*tag*/) {
  return std::array{"master", "first_moment", "second_moment", "reference"};
}
inline constexpr std::array kStateParts{StatePart::kMaster, StatePart::kFirstMoment,
                                        StatePart::kSecondMoment};

// A part is an array of values, and perhaps a companion: a master's remainders, or a moment's
// scales.
struct StoredTypes {
  DType values;
  std::optional<DType> companion;
  int64_t group = 1;  // values for each element of the companion
};
StoredTypes stored_types(StatePart part, StateFormat format, DType precision);

// The narrowest floating-point type that holds all of a part's values exactly.
DType exact_type(StatePart part, StateFormat format);

// Between fp32 and the stored arrays, in host memory. Storing rounds to nearest, and changes
// nothing in what has been loaded from the same format.
void store_state(StatePart part, Buffer exact, Buffer values, Buffer companion);
void load_state(StatePart part, Buffer exact, Buffer values, Buffer companion);

// The master: a parameter's fp32 value.
//
// Under fp32 it is the weights themselves. Under bf16 it is the weights plus a 16-bit remainder,
// which saves two bytes a parameter over a separate copy:
//
//   weights = (bits + 0x8000) >> 16      remainder = int16(bits)
//   bits    = (weights << 16) + remainder
//
// That is exact for finite values. It rounds ties away from zero; ties to even would lose a bit.
//
// fp16 has too few exponent bits for that. Its remainder is the whole master, in fp32, and the
// weights are only ever written: the master rounded to nearest even.

// What is kept beside `weights` of fp32, bf16 or fp16.
constexpr std::optional<DType> remainder_dtype(DType weights) {
  if (weights == DType::kFp32) return std::nullopt;
  return weights == DType::kBf16 ? DType::kInt16 : DType::kFp32;
}

// Both work in host memory, on equally long buffers. `remainder` is empty for fp32 weights.
void split_master(Buffer master, Buffer weights, Buffer remainder);
void join_master(Buffer master, Buffer weights, Buffer remainder);

// Throws unless `weights` and `remainder` together hold `elements` masters.
void check_master(Buffer weights, Buffer remainder, int64_t elements);

}  // namespace sluice::optim
