// Counter-based random numbers. A value depends on a key and an index alone, so it is the same
// whichever rank, thread or device draws it, in whatever order and however often.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "sluice/core/numeric.h"

namespace sluice {

class RandomKey {
 public:
  SLUICE_HOST_DEVICE constexpr RandomKey() : RandomKey(0) {}
  SLUICE_HOST_DEVICE constexpr explicit RandomKey(uint64_t seed) : state_(mix(seed + kGamma)) {}

  // An independent key for a step, a layer or a purpose.
  SLUICE_HOST_DEVICE constexpr RandomKey with(uint64_t number) const {
    return RandomKey(bits(number));
  }
  constexpr RandomKey with(std::string_view name) const {
    RandomKey key = with(name.size());
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }

  // Element `index` of the SplitMix64 sequence that starts at this key.
  SLUICE_HOST_DEVICE constexpr uint64_t bits(uint64_t index) const {
    return mix(state_ + ((index + 1) * kGamma));
  }

  // In [0, 1).
  SLUICE_HOST_DEVICE constexpr float uniform(uint64_t index) const {
    return static_cast<float>(bits(index) >> 40U) * 0x1p-24F;
  }

  // Standard normal, by Box and Muller's method.
  float normal(uint64_t index) const {
    const uint64_t both = bits(index);
    return radius(both >> 40U) * cosine(both & 0xFFFFFFU);
  }
  // Its two factors, each from 24 bits.
  static float radius(uint64_t bits) {
    return std::sqrt(-2 * std::log(static_cast<float>(bits + 1) * 0x1p-24F));
  }
  static float cosine(uint64_t bits) {
    return std::cos(kTwoPi * (static_cast<float>(bits) * 0x1p-24F));
  }

 private:
  static constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;
  static constexpr float kTwoPi = 6.2831853F;

  SLUICE_HOST_DEVICE static constexpr uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EB;
    return x ^ (x >> 31U);
  }

  uint64_t state_;
};

}  // namespace sluice
