#pragma once

#include "src/plan/machine.h"
#include "src/plan/plan.h"
#include "src/plan/request.h"

namespace sluice {

// For a run that no plan fits: an InputError with the shortfall, and the settings that would fit.
[[noreturn]] void refuse(const ModelLayout& model, const Machine& machine,
                         const PlanRequest& request);

}  // namespace sluice
