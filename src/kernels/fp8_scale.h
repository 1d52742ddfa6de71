// How a matrix gets its one fp8 scale, a power of two. Host code and kernels share this.
//
// A kernel that rounds its result as it makes it needs the scale before it has seen the peak, the
// largest magnitude. So it first makes a sample of the rows, and guesses from their peak with room
// to spare. If the whole then turns out not to fit, it is made again with a scale from its own
// peak.
//
// So no value is ever clipped, and the scale follows from the matrix alone: there is no history to
// save, and recomputing gives the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "sluice/core/numeric.h"
#include "src/kernels/kinds.h"

namespace sluice::kernels {

inline constexpr int64_t kFp8SampleStride = 32;

// The sample ends with the last row, and so tends to miss the first token of a sequence. In a
// trained model that one can be a thousand times the rest, and is better served by an exact fit.
SLUICE_HOST_DEVICE inline int64_t first_sampled_row(int64_t rows) {
  return (rows - 1) % kFp8SampleStride;
}

struct Fp8Peaks {
  float of_sample;
  float of_all;
};

// Brings `peak` into [2^binade, 2^(binade + 1)). NaN if it is not finite.
SLUICE_HOST_DEVICE inline float scale_into(int binade, float peak) {
  const int exponent = static_cast<int>(from_bits<uint32_t>(peak) >> 23U) & 0xFF;
  if (exponent == 0xFF) return NAN;
  const int scaled = exponent - binade;
  return from_bits<float>(static_cast<uint32_t>(scaled > 1 ? scaled : 1) << 23U);
}

// Room above the sample costs range below it, of which E4M3 has little and E5M2 plenty. Other rows
// may be at least 3.5 times as large in the one, and 112 times in the other.
SLUICE_HOST_DEVICE inline float guessed_scale(Fp8Format format, float peak_of_sample) {
  return scale_into(format == Fp8Format::kE4M3 ? 6 : 8, peak_of_sample);
}

SLUICE_HOST_DEVICE inline float final_scale(Fp8Format format, Fp8Peaks peaks) {
  const bool narrow = format == Fp8Format::kE4M3;
  const float largest_code = narrow ? 448 : 57344;
  const float guess = guessed_scale(format, peaks.of_sample);
  return peaks.of_all / guess <= largest_code ? guess : scale_into(narrow ? 7 : 14, peaks.of_all);
}

}  // namespace sluice::kernels
