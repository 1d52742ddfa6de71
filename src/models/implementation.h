#pragma once

#include <array>
#include <cstdint>

namespace sluice::models {

// Whose layers run a model.
enum class Implementation : uint8_t { kNative, kTransformers };
constexpr auto enum_names(Implementation /*tag*/) { return std::array{"native", "transformers"}; }

}  // namespace sluice::models
