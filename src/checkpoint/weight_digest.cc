#include "src/checkpoint/weight_digest.h"

#include <bit>
#include <span>

#include "sluice/core/random.h"

namespace sluice::checkpoint {

// A weight's term is the two halves of one wide product, of its bits and its place, folded
// together. That costs less than reading the weight does.
void WeightDigest::add(const plan::NamedTensor& tensor, int64_t first, Buffer values) {
  const RandomKey key = RandomKey().with(tensor.name);
  const uint64_t mask = key.bits(0);
  const uint64_t stride = key.bits(1) | 1U;
  uint64_t place = key.bits(2) + (first * stride);
  uint64_t sum = 0;
  for (const float value : std::span(values.as<const float>(), values.elements)) {
    const __uint128_t product = __uint128_t{std::bit_cast<uint32_t>(value) ^ mask} * place;
    sum += static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64U);
    place += stride;
  }
  sum_ += sum;
}

}  // namespace sluice::checkpoint
