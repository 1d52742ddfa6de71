// Chooses the batch split. That changes the order of summation, so it follows from sizes, budgets
// and the kind of link alone: not from other rates, threads, the overlap mode or the tiers that
// were asked for.
#pragma once

#include <cstdint>
#include <vector>

#include "src/plan/machine.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// The least n in [low, high] for which `holds`, or `high` if there is none.
template <class Predicate>
int64_t least(int64_t low, int64_t high, Predicate holds) {
  if (holds(low)) return low;
  while (high - low > 1) {
    const int64_t middle = low + ((high - low) / 2);
    (holds(middle) ? high : low) = middle;
  }
  return high;
}

// Past this many tokens a micro-batch's GEMMs gain nothing; at a quarter they lose a few percent.
constexpr int64_t micro_batch_tokens(DeviceKind device) {
  return device == DeviceKind::kCuda ? 16384 : 4096;
}

// The best split, and then the smaller ones that the request allows, in order of preference.
std::vector<BatchSplit> candidate_splits(const ModelLayout& model, const Machine& machine,
                                         const PlanRequest& request, const StepSizes& data);

// A model with hooks may hand in its gradients any number of times, so it is planned as for several
// sweeps. Its micro-batches are small enough that a few layers' activations fit `room`, in bytes.
// They are no smaller, since the GPU would wait for Python, whose time is the same for any size.
BatchSplit split_for_hooks(const ModelLayout& model, const Machine& machine,
                           const PlanRequest& request, int64_t room);

}  // namespace sluice::plan
