// No checkpoint and no export holds a number that is not finite.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "sluice/core/buffer.h"

namespace sluice::checkpoint {

// The first of the fp32 `values` that is not finite once it is rounded to `dtype`.
inline std::optional<int64_t> first_non_finite(Buffer values, DType dtype) {
  float limit = std::numeric_limits<float>::infinity();  // the least that rounds to infinity
  if (dtype == DType::kBf16) limit = 0x1.FFp127F;
  if (dtype == DType::kFp16) limit = 65520;
  const std::span all(values.as<const float>(), values.elements);
  const auto found =
      std::ranges::find_if_not(all, [limit](float value) { return std::abs(value) < limit; });
  return found == all.end() ? std::nullopt : std::optional(found - all.begin());
}

}  // namespace sluice::checkpoint
