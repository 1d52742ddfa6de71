#pragma once

#include <array>
#include <cstdint>

#include "sluice/core/buffer.h"

namespace sluice {

// The kinds of allocation. An `id` tells those of one kind apart.
enum class Space : uint8_t {
  kWeights,  // this and the next eight: a shard; the id is the unit
  kGradients,
  kRemainders,
  kFirstMoments,
  kSecondMoments,
  kFirstScales,
  kSecondScales,
  kShadow,
  kShadowRemainders,
  kWorkspace,     // gathered weights and whole gradients, while they are in use
  kSquaredNorms,  // an fp64 a unit, for the norm; this and the next two: the id is the tier
  kUpdateStaging,
  kTransferStaging,
  kHostSwap,  // this and the next two: the id is the block
  kNvmeSwap,
  kSaved,  // stands for LibTorch's tensors, with a byte for each micro-batch
};

constexpr bool holds_moments(Space space) {
  return space == Space::kFirstMoments || space == Space::kSecondMoments ||
         space == Space::kFirstScales || space == Space::kSecondScales;
}
constexpr bool holds_optimizer_state(Space space) {
  return space == Space::kRemainders || holds_moments(space);
}
constexpr bool holds_shadow(Space space) {
  return space == Space::kShadow || space == Space::kShadowRemainders;
}

// A range of one allocation: an address that is known before any memory is taken.
struct Place {
  Space space = Space::kWorkspace;
  int id = 0;
  int64_t offset = 0;  // bytes
  int64_t elements = 0;
  DType dtype = DType::kByte;
  int unit = -1;  // whose weights or gradient it holds, if any

  int64_t end() const { return offset + (elements * size_of(dtype)); }
  Place slice(int64_t first, int64_t count) const {
    return {space, id, offset + (first * size_of(dtype)), count, dtype, unit};
  }
};

}  // namespace sluice
