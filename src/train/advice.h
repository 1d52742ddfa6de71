// What to do about a run that does not fit.
#pragma once

#include "src/plan/machine.h"
#include "src/train/model_options.h"

namespace sluice::train {

// plan::make_plan() for `layout`. Its refusal first offers the ways of training that need less
// memory, each with its predicted speed, and then more hardware.
plan::Plan plan_or_advise(const config::Config& config, const models::Architecture& architecture,
                          const plan::ModelLayout& layout, const plan::Machine& machine,
                          const plan::PlanRequest& request);

}  // namespace sluice::train
