// How optimizer.state stores a parameter's master and moments.
//
//          master                               each moment
//   fp32   exact: see master.h                  fp32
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

namespace sluice {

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

}  // namespace sluice
