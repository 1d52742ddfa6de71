// The update of compact state, for the CPU and CUDA alike: widen to fp32, update_element(), and
// round back.
//
// Why it rounds at random
//
// Most of an update's changes are smaller than half a step of these formats. Rounding to nearest
// would lose them all: at beta2 0.999 a bf16 second moment would never decay. So every format keeps
// the leading bits of an fp32, and noise is added to the rest before it is cut off. That is
// unbiased, takes integers alone, and gives the same bits on every instruction set.
#pragma once

#include <cstdint>

#include "core/pack.h"
#include "src/optim/adam_kernel.h"
#include "src/optim/state.h"

namespace sluice::optim {

// `bits` without their last kDropped, rounded up with the probability that those stand for.
template <uint32_t kDropped>
SLUICE_HOST_DEVICE uint32_t round_off(uint32_t bits, uint32_t noise) {
  return (bits + (noise >> (32 - kDropped))) >> kDropped;
}

// A GPU takes some neighbours in one access. The CPU reads them where they lie: it would copy a
// pack in narrow moves, which its wide loads of the copy then have to wait for.
template <int kWidth, class T>
SLUICE_HOST_DEVICE auto neighbours(const T* from) {
#ifdef __CUDA_ARCH__
  return load_pack<kWidth>(from);
#else
  struct InPlace {
    const T* values;
    T operator[](int i) const { return values[i]; }
  };
  return InPlace{from};
#endif
}

// A master of 24 bits: as in state.h, with half the remainder.

SLUICE_HOST_DEVICE inline float load_short_master(Bf16 weight, int8_t remainder) {
  return from_bits<float>((uint32_t{weight} << 16U) + static_cast<uint32_t>(remainder * 256));
}

SLUICE_HOST_DEVICE inline void store_short_master(float master, uint32_t noise, Bf16& weight,
                                                  int8_t& remainder) {
  const uint32_t kept = round_off<8>(from_bits<uint32_t>(master), noise);
  weight = static_cast<Bf16>((kept + 0x80U) >> 8U);
  remainder = static_cast<int8_t>(kept);
}

// A moment in 8 bits, companded logarithmically. A magnitude's level is its exponent and the first
// kFraction bits after it. The scale is the group's highest level, and a code is the distance below
// that, which spans a factor of 2^16.
//
// Further down, a first moment becomes 0 and a second moment stays at the lowest level. Both make
// the step smaller; a second moment of 0 would make it huge.
template <uint32_t kFraction, bool kSigned>
struct MomentCode {
  static constexpr uint32_t kDropped = 23 - kFraction;
  static constexpr uint32_t kFarthest = kSigned ? 0x7F : 0xFF;

  SLUICE_HOST_DEVICE static float value(uint32_t code, uint32_t scale) {
    const uint32_t distance = code & kFarthest;
    const uint32_t bits = ((code - distance) << 24U) | ((scale - distance) << kDropped);
    return from_bits<float>(kSigned && distance == kFarthest ? 0 : bits);
  }

  // `of_group` turns the highest of these kWidth levels into the highest of their group.
  template <int kWidth, class Noise, class OfGroup>
  SLUICE_HOST_DEVICE static void store(const Pack<float, kWidth>& moments, Noise noise,
                                       OfGroup of_group, uint8_t* to, uint16_t* scale) {
    Pack<uint32_t, kWidth> levels;
    uint32_t highest = 0;
    for (int j = 0; j < kWidth; ++j) {
      levels[j] = round_off<kDropped>(from_bits<uint32_t>(moments[j]) & 0x7FFFFFFFU, noise(j));
      highest = levels[j] > highest ? levels[j] : highest;
    }
    highest = of_group(highest);
    Pack<uint8_t, kWidth> codes;
    for (int j = 0; j < kWidth; ++j) {
      const uint32_t distance = highest - levels[j];
      const uint32_t sign = kSigned ? (from_bits<uint32_t>(moments[j]) >> 24U) & 0x80U : 0;
      codes[j] = static_cast<uint8_t>(sign | (distance < kFarthest ? distance : kFarthest));
    }
    store_pack(codes, to);
    *scale = static_cast<uint16_t>(highest);
  }
};
using FirstCode = MomentCode<3, true>;
using SecondCode = MomentCode<4, false>;

// For a caller that works on a whole group at once.
struct WholeGroup {
  SLUICE_HOST_DEVICE uint32_t operator()(uint32_t highest) const { return highest; }
};

// Some neighbouring parameters in fp32.
template <int kWidth>
struct Widened {
  Pack<float, kWidth> master, first_moment, second_moment;
  Pack<uint32_t, kWidth> noise;

  // Only leading bits are used, and another odd factor gives others.
  SLUICE_HOST_DEVICE uint32_t first_noise(int j) const { return noise[j] * 0x2C1B3C6DU; }
  SLUICE_HOST_DEVICE uint32_t second_noise(int j) const { return noise[j] * 0x297A2D39U; }
};

struct Bf16State {
  explicit Bf16State(const AdamSlices& slices)
      : weights(slices.weights.as<Bf16>()),
        first_moment(slices.first_moment.as<Bf16>()),
        second_moment(slices.second_moment.as<Bf16>()) {}

  template <int kWidth>
  SLUICE_HOST_DEVICE void load(int64_t i, Widened<kWidth>& wide) const {
    const auto w = neighbours<kWidth>(weights + i);
    const auto m = neighbours<kWidth>(first_moment + i);
    const auto v = neighbours<kWidth>(second_moment + i);
    for (int j = 0; j < kWidth; ++j) {
      wide.master[j] = widen(w[j]);
      wide.first_moment[j] = widen(m[j]);
      wide.second_moment[j] = widen(v[j]);
    }
  }

  template <int kWidth, class OfGroup>
  SLUICE_HOST_DEVICE void store(int64_t i, const Widened<kWidth>& wide, OfGroup /*unused*/) const {
    const auto rounded = [](float value, uint32_t noise) {
      return static_cast<Bf16>(round_off<16>(from_bits<uint32_t>(value), noise));
    };
    Pack<Bf16, kWidth> w;
    Pack<Bf16, kWidth> m;
    Pack<Bf16, kWidth> v;
    for (int j = 0; j < kWidth; ++j) {
      w[j] = rounded(wide.master[j], wide.noise[j]);
      m[j] = rounded(wide.first_moment[j], wide.first_noise(j));
      v[j] = rounded(wide.second_moment[j], wide.second_noise(j));
    }
    store_pack(w, weights + i);
    store_pack(m, first_moment + i);
    store_pack(v, second_moment + i);
  }

  Bf16* weights;
  Bf16* first_moment;
  Bf16* second_moment;
};

struct Int8State {
  explicit Int8State(const AdamSlices& slices)
      : weights(slices.weights.as<Bf16>()),
        remainder(slices.remainder.as<int8_t>()),
        first_codes(slices.first_moment.as<uint8_t>()),
        second_codes(slices.second_moment.as<uint8_t>()),
        first_scales(slices.first_scales.as<uint16_t>()),
        second_scales(slices.second_scales.as<uint16_t>()) {}

  template <int kWidth>
  SLUICE_HOST_DEVICE void load(int64_t i, Widened<kWidth>& wide) const {
    const auto w = neighbours<kWidth>(weights + i);
    const auto rest = neighbours<kWidth>(remainder + i);
    const auto m = neighbours<kWidth>(first_codes + i);
    const auto v = neighbours<kWidth>(second_codes + i);
    const uint32_t first_scale = first_scales[i / kGroupElements];
    const uint32_t second_scale = second_scales[i / kGroupElements];
    for (int j = 0; j < kWidth; ++j) {
      wide.master[j] = load_short_master(w[j], rest[j]);
      wide.first_moment[j] = FirstCode::value(m[j], first_scale);
      wide.second_moment[j] = SecondCode::value(v[j], second_scale);
    }
  }

  template <int kWidth, class OfGroup>
  SLUICE_HOST_DEVICE void store(int64_t i, const Widened<kWidth>& wide, OfGroup of_group) const {
    Pack<Bf16, kWidth> w;
    Pack<int8_t, kWidth> rest;
    for (int j = 0; j < kWidth; ++j)
      store_short_master(wide.master[j], wide.noise[j], w[j], rest[j]);
    store_pack(w, weights + i);
    store_pack(rest, remainder + i);
    FirstCode::store(
        wide.first_moment, [&](int j) { return wide.first_noise(j); }, of_group, first_codes + i,
        first_scales + (i / kGroupElements));
    SecondCode::store(
        wide.second_moment, [&](int j) { return wide.second_noise(j); }, of_group, second_codes + i,
        second_scales + (i / kGroupElements));
  }

  Bf16* weights;
  int8_t* remainder;
  uint8_t* first_codes;
  uint8_t* second_codes;
  uint16_t* first_scales;
  uint16_t* second_scales;
};

template <class State, class Gradient>
struct CompactUpdate {
  AdamScalars k;
  State state;
  const Gradient* gradient;
  int64_t elements;
  int64_t decayed;
  uint32_t first_counter;

  // RandomKey's 64-bit products would cost more than the update; this is Wellons' 32-bit mixer.
  SLUICE_HOST_DEVICE static uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16U)) * 0x7FEB352DU;
    x = (x ^ (x >> 15U)) * 0x846CA68BU;
    return x ^ (x >> 16U);
  }

  // Updates kWidth parameters of one group, from `i` on.
  template <int kWidth, class OfGroup>
  SLUICE_HOST_DEVICE void run(int64_t i, OfGroup of_group) const {
    Widened<kWidth> wide;
    state.load(i, wide);
    const auto gradients = neighbours<kWidth>(gradient + i);
    const AdamArrays<float, Gradient> arrays{wide.master.values, nullptr, wide.first_moment.values,
                                             wide.second_moment.values, gradients.values};
    const Decay decay = i < decayed ? k.decay : Decay{};
    const uint32_t counter = first_counter + static_cast<uint32_t>(i);
    for (int j = 0; j < kWidth; ++j) {
      update_element(k, decay, arrays, j);
      wide.noise[j] = mix(counter + j);
    }
    state.store(i, wide, of_group);
  }
};

// Calls `function` with the CompactUpdate of `slices`.
template <class Function>
void with_compact_update(const AdamScalars& scalars, const AdamSlices& slices,
                         const Function& function) {
  const auto counter = static_cast<uint32_t>(slices.rounding.bits(0) + slices.first);
  with_element_type(slices.gradient.dtype, [&](auto gradient) {
    using Gradient = decltype(gradient);
    const auto call = [&](auto state) {
      function(CompactUpdate<decltype(state), Gradient>{
          scalars, state, slices.gradient.as<Gradient>(), slices.weights.elements, slices.decayed,
          counter});
    };
    slices.remainder.empty() ? call(Bf16State(slices)) : call(Int8State(slices));
  });
}

// As adam_update_simd() and adam_update_cuda().
void compact_update_simd(const AdamScalars& scalars, const AdamSlices& slices);
void compact_update_cuda(const AdamScalars& scalars, const AdamSlices& slices, Stream& stream);

}  // namespace sluice::optim
