#pragma once

#include <cstdint>

#include "sluice/core/stream.h"
#include "src/checkpoint/lora_config.h"
#include "src/plan/layout.h"

namespace sluice {

// How a model is to be computed. Nothing here depends on where its state is kept.
struct ModelOptions {
  DeviceKind device = DeviceKind::kCpu;
  DType precision = DType::kFp32;
  int64_t sequence_length = 0;
  bool deterministic = false;
  LoraConfig lora;
  bool frozen = false;        // nothing is trained
  int sequences_per_row = 1;  // this and the rest: as in ModelLayout
  int sequence_parallel = 1;
  ShadowWeights reference = ShadowWeights::kNone;
  StateFormat state = StateFormat::kFp32;
  bool fp8 = false;
};

}  // namespace sluice
