// The plans that are worth trying: where to place each unit, for each batch split.
#pragma once

#include <vector>

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// The numbers of shards that a copy of the state can have on those ranks, in rising order.
std::vector<int> possible_shards(const ModelLayout& model, int ranks);

// The ways to place a run, in order of preference, each with its activations at their smallest.
// Not all need fit; if none does, they are the nearest misses. `gathered` is GenerationPlan's.
// Unless the request has a number of shards, they have the most, which takes the least memory.
std::vector<Plan> candidate_plans(const ModelLayout& model, const Machine& machine,
                                  PlanRequest request, bool gathered = false);

}  // namespace sluice::plan
