#pragma once

#include <cstdint>
#include <optional>

#include "sluice/core/stream.h"
#include "sluice/optim/config.h"
#include "sluice/plan/config.h"
#include "sluice/scaler/config.h"

namespace sluice {

// The same on every rank, but for `gpu`. An empty optional is Sluice's to choose. Fields mean what
// the trainer's config keys of the same names do.
struct TrainingOptions {
  int64_t rows = 32;  // the most that a rank gives to one step
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> sweep;
  std::optional<DeviceKind> device;
  std::optional<int> gpu;  // this rank's, by CUDA's numbering
  std::optional<DType> precision;
  uint64_t seed = 0;  // of the modules' random numbers, such as dropout's
  int64_t keep_checkpoints = 2;

  OptimizerConfig optimizer;
  ScalerConfig scaler;
  MemoryConfig memory;
};

}  // namespace sluice
