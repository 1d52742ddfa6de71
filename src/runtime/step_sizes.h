// Measures a run's steps before it takes them, so that it is planned for its data's real lengths.
#pragma once

#include <cstdint>

#include "src/runtime/batches.h"

namespace sluice::runtime {

// Of the batches of `data` below `batches`, and those of its evaluation, on `request`'s split among
// `ranks`. The ranks of `world` share the work, and need not be as many. Collective.
plan::StepSizes measure_steps(World& world, const TrainingData& data, int64_t batches,
                              const plan::ModelLayout& model, const plan::PlanRequest& request,
                              int ranks);

}  // namespace sluice::runtime
