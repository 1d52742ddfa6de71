#pragma once

#include <optional>

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// Gives `recomputable` to the entries that can be recomputed, and `other` to the rest.
ActivationPlan uniform_activations(const ModelLayout& model, SweepSize size,
                                   StashPolicy recomputable, StashPolicy other);
// The same, for each size of sweep that the plan's split makes of its data.
void set_activation_policies(const ModelLayout& model, StashPolicy recomputable, StashPolicy other,
                             Plan& plan);

// Recomputes just the entries that take no GEMM and no attention.
ActivationPlan keep_all_but_the_cheap(const ModelLayout& model, SweepSize size);

// Spends the memory that a plan leaves free on recomputing less, in each size of sweep. Entries are
// ranked by the time saved for each byte; they are kept while the device has room, and then swapped
// while the link can hide the copy. `only` restricts that to one policy.
void reduce_recomputation(const ModelLayout& model, const Machine& machine,
                          std::optional<StashPolicy> only, Plan& plan);

}  // namespace sluice::plan
