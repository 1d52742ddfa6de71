#pragma once

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// Large enough that a copy's or a request's fixed cost does not show.
inline constexpr int64_t kLaneBytes = 8 * kMiB;
inline constexpr int kMaxTransferLanes = 16;

// Where a unit is updated. State on the device stays there. Other state is shared, chunk by chunk,
// between the cores and the device, unless the cores would only slow the device down.
Job::Sites update_sites(const ModelLayout& model, const Plan& plan, int unit);

// Sets the shapes of the plan's two pipelines, to suit its placements and activation policies.
// Their staging takes at most an eighth of a budget, or one smallest lane each.
void choose_lanes(const ModelLayout& model, const Machine& machine, Plan& plan);

}  // namespace sluice::plan
