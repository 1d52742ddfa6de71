#include "src/plan/planner.h"

#include <optional>
#include <utility>

#include "sluice/core/error.h"
#include "src/plan/activation_policy.h"
#include "src/plan/candidates.h"
#include "src/plan/memory.h"
#include "src/plan/refusal.h"
#include "src/plan/step_time.h"

namespace sluice {
namespace {

std::optional<Plan> fastest(const ModelLayout& model, const Machine& machine,
                            const PlanRequest& request, bool gathered) {
  std::optional<Plan> best;
  double best_seconds = 0;
  for (Plan plan : candidate_plans(model, machine, request, gathered)) {
    if (!machine.holds(predict_bytes(model, plan))) continue;
    reduce_recomputation(model, machine, request.memory.activations, plan);
    // A later candidate offloads more, so it must be clearly faster.
    const double seconds = predict_step_time(model, plan, machine).seconds;
    if (!best || seconds < 0.99 * best_seconds) {
      best = std::move(plan);
      best_seconds = seconds;
    }
  }
  return best;
}

}  // namespace

Plan make_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
  std::optional<Plan> plan;
  if (request.generation.is_frequent) plan = fastest(model, machine, request, /*gathered=*/true);
  if (!plan) plan = fastest(model, machine, request, /*gathered=*/false);
  if (!plan) refuse(model, machine, request);
  plan->generation.gathered =
      plan->generation.sequences > 0 && has_room_to_gather(model, machine, *plan);
  return *plan;
}

bool has_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
  try {
    make_plan(model, machine, request);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

bool has_room_to_gather(const ModelLayout& model, const Machine& machine, Plan plan) {
  plan.generation.gathered = true;
  return machine.holds(predict_bytes(model, plan));
}

}  // namespace sluice
