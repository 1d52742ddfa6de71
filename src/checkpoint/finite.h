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
  const auto is_finite = [limit](float value) { return std::abs(value) < limit; };
  // A loop of a fixed length with no early exit is one that the compiler vectorizes.
  constexpr size_t kAtOnce = 64;
  size_t checked = 0;
  for (; checked + kAtOnce <= all.size(); checked += kAtOnce) {
    unsigned count = 0;
    for (size_t i = 0; i < kAtOnce; ++i) count += is_finite(all[checked + i]) ? 1 : 0;
    if (count < kAtOnce) break;
  }
  const auto found =
      std::find_if_not(all.begin() + static_cast<int64_t>(checked), all.end(), is_finite);
  return found == all.end() ? std::nullopt : std::optional(found - all.begin());
}

}  // namespace sluice::checkpoint
