#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "sluice/core/buffer.h"
#include "sluice/core/stream.h"

namespace sluice {

class Fields;

enum class OptimizerType : uint8_t {
  kAdamW,  // decay shrinks the weights directly
  kAdam,   // decay is added to the gradient (L2)
};
constexpr auto enum_names(OptimizerType /*tag*/) { return std::array{"adamw", "adam"}; }

// When the update runs.
enum class Overlap : uint8_t {
  kNone,      // after backward, with nothing beside it
  kForward,   // under the next step's forward
  kBackward,  // as each unit's gradient lands; rules out clipping
};
constexpr auto enum_names(Overlap /*tag*/) { return std::array{"none", "forward", "backward"}; }

// How the master and the moments are stored.
enum class StateFormat : uint8_t { kFp32, kBf16, kInt8 };
constexpr auto enum_names(StateFormat /*tag*/) { return std::array{"fp32", "bf16", "int8"}; }

struct OptimizerConfig {
  OptimizerType type = OptimizerType::kAdamW;
  double lr = 1e-5;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double clip_norm = 1;
  std::optional<Overlap> overlap;
  StateFormat state = StateFormat::kFp32;

  void declare(Fields& fields);
  // Both say what "auto" becomes. An InputError if the one asked for cannot serve.
  DType precision_for(std::optional<DType> given, DeviceKind device) const;
  Overlap overlap_for(bool scales_loss) const;
};

}  // namespace sluice
