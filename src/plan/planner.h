#pragma once

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// A plan within the machine's budgets that offloads only what does not fit. If there is none, an
// InputError gives the shortfall and the settings that would fit. A pure function.
Plan make_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request);
bool has_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request);

// Whether to lay the model out as `untiled`. Tiles make every step recompute, which is not worth it
// for a few long rows among short ones, unless those would take much of the device.
bool is_better_untiled(const ModelLayout& tiled, const ModelLayout& untiled, const Machine& machine,
                       const PlanRequest& request);

// Whether the plan leaves room for all weights to be whole on the device, while nothing trains.
bool has_room_to_gather(const ModelLayout& model, const Machine& machine, Plan plan);

}  // namespace sluice::plan
