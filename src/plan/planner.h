#pragma once

#include <string>
#include <vector>

#include "sluice/core/error.h"
#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// The refusal of a run that no plan fits. Each of its `remedies` has been planned with, and fits.
struct DoesNotFit : InputError {
  DoesNotFit(std::string its_shortfall, std::vector<std::string> its_remedies);

  std::string shortfall;
  std::vector<std::string> remedies;
};

// A plan within the machine's budgets that offloads only what does not fit, or else DoesNotFit. A
// pure function.
Plan make_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request);
bool has_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request);

// Whether to lay the model out as `untiled`. Tiles make every step recompute, which is not worth it
// for a few long rows among short ones, unless those would take much of the device.
bool is_better_untiled(const ModelLayout& tiled, const ModelLayout& untiled, const Machine& machine,
                       const PlanRequest& request);

// Whether the plan leaves room for all weights to be whole on the device, while nothing trains.
bool has_room_to_gather(const ModelLayout& model, const Machine& machine, Plan plan);

}  // namespace sluice::plan
