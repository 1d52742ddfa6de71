#include "src/plan/planner.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/error.h"
#include "src/plan/activation_policy.h"
#include "src/plan/candidates.h"
#include "src/plan/machine.h"
#include "src/plan/memory.h"
#include "src/plan/plan.h"
#include "src/plan/splitter.h"
#include "src/plan/step_time.h"

namespace sluice::plan {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

bool any_fit(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
  return std::ranges::any_of(candidate_plans(model, machine, request), [&](const Plan& plan) {
    return machine.holds(predict_bytes(model, plan));
  });
}

// Each has been planned with, and fits.
std::vector<std::string> remedies(const ModelLayout& model, const Machine& machine,
                                  const PlanRequest& request) {
  constexpr const char* kIfThere = " (if that much is free)";
  std::vector<std::string> found;
  const PlanRequest free{.global_batch = request.global_batch,
                         .overlap = request.overlap,
                         .generation = {request.generation.sequences},
                         .data = request.data};
  if (any_fit(model, machine, free)) {
    found.push_back(
        str("leave train.micro_", request.micro_tokens ? "tokens" : "batch", ", train.sweep",
            request.generation.at_once ? ", train.generation_batch" : "",
            request.shard_ranks ? ", train.shard_ranks" : "", " and the memory tiers at auto"));
  }

  for (const Tier tier : kTiers) {
    if (tier == Tier::kDevice && machine.has_whole_card) continue;
    Machine larger = machine;
    larger.budgets[tier] = kUnlimited;
    if (!any_fit(model, larger, request)) continue;
    const int64_t step = tier == Tier::kNvme ? kGiB : kMiB;
    const int64_t needed =
        step * least(machine.budgets[tier] / step, kUnlimited >> 36U, [&](int64_t steps) {
          larger.budgets[tier] = steps * step;
          return any_fit(model, larger, request);
        });
    const int64_t of_node = needed * machine.ranks_per_node;
    if (tier == Tier::kDevice)
      found.push_back(str("memory.device_budget=", needed / kMiB, "MiB", kIfThere));
    if (tier == Tier::kHost)
      found.push_back(str("memory.host_budget=", of_node / kMiB, "MiB", kIfThere));
    if (tier == Tier::kNvme) {
      found.push_back(str("memory.nvme_paths on disks with room for ", of_node / kGiB, " GiB"));
    }
  }

  constexpr int kMostRanks = 4096;
  for (Machine more = machine; (more.ranks *= 2) <= kMostRanks;) {
    if (!any_fit(model, more, request)) continue;
    found.push_back(str(more.ranks, " ranks, ", machine.ranks_per_node, " on each node"));
    break;
  }
  return found;
}

[[noreturn]] void refuse(const ModelLayout& model, const Machine& machine,
                         const PlanRequest& request) {
  const auto shortfall = [&](const TierBytes& bytes, Tier tier) {
    return std::max<int64_t>(0, bytes[tier] - machine.room(tier, bytes));
  };
  std::vector<TierBytes> needs;
  for (const Plan& plan : candidate_plans(model, machine, request))
    needs.push_back(predict_bytes(model, plan));
  const TierBytes bytes = std::ranges::min(needs, {}, [&](const TierBytes& it) {
    return shortfall(it, Tier::kDevice) + shortfall(it, Tier::kHost) + shortfall(it, Tier::kNvme);
  });

  std::string message = "this run does not fit.";
  for (const Tier tier : kTiers) {
    if (shortfall(bytes, tier) == 0) continue;
    message += str(" Each rank needs ", format_bytes(bytes[tier]), " on the ", name_of(tier),
                   " tier and has ", format_bytes(machine.room(tier, bytes)), ": ",
                   format_bytes(shortfall(bytes, tier)), " short.");
  }
  throw DoesNotFit(message, remedies(model, machine, request));
}

std::optional<Plan> fastest(const ModelLayout& model, const Machine& machine,
                            const PlanRequest& request, bool gathered) {
  std::optional<Plan> best;
  double best_seconds = 0;
  for (Plan plan : candidate_plans(model, machine, request, gathered)) {
    if (!machine.holds(predict_bytes(model, plan))) continue;
    if (!model.has_hooks) reduce_recomputation(model, machine, request.memory.activations, plan);
    // A later candidate offloads more, so it must be clearly faster.
    const double seconds = predict_step_time(model, plan, machine).seconds;
    if (!best || seconds < 0.99 * best_seconds) {
      best = std::move(plan);
      best_seconds = seconds;
    }
  }
  return best;
}

std::optional<Plan> fastest(const ModelLayout& model, const Machine& machine,
                            const PlanRequest& request) {
  std::optional<Plan> plan;
  if (request.generation.is_frequent) plan = fastest(model, machine, request, /*gathered=*/true);
  return plan ? plan : fastest(model, machine, request, /*gathered=*/false);
}

void require_valid_mesh(const ModelLayout& model, int ranks, const PlanRequest& request) {
  const std::vector<int> valid = possible_shards(model, ranks);
  if (valid.empty()) {
    throw InputError("train.expert_parallel is ", model.expert_parallel, ", but the experts' ",
                     "matrices do not divide into as many multiples of ", kAlignment,
                     " weights. Lower it");
  }
  if (!request.shard_ranks || std::ranges::count(valid, *request.shard_ranks) > 0) return;
  throw InputError(
      "train.shard_ranks is ", *request.shard_ranks, ", but it must divide the ", ranks, " rank(s)",
      model.expert_parallel > 1
          ? ", be a multiple of train.expert_parallel, and divide the experts' matrices"
          : "",
      "; expected one of ", join(valid));
}

// A copy takes whole nodes. Like the batch split, the mesh changes the order of summation, so the
// tiers and the overlap that were asked for have no say.
std::map<int, double> compare_meshes(const ModelLayout& model, const Machine& machine,
                                     PlanRequest request) {
  std::map<int, double> seconds;
  if (request.shard_ranks || model.has_hooks || !machine.spans_nodes() || !machine.has_even_nodes)
    return seconds;
  request.memory = {};
  request.overlap = Overlap::kForward;
  for (const int shards : possible_shards(model, machine.ranks)) {
    if ((machine.ranks - shards) % machine.ranks_per_node != 0) continue;
    request.shard_ranks = shards;
    if (const std::optional<Plan> plan = fastest(model, machine, request))
      seconds[shards] = predict_step_time(model, *plan, machine).seconds;
  }
  return seconds;
}

// Of the meshes that are about as fast as the best, it is the one whose gathers span the fewest
// nodes, since a network seldom keeps to its measured rate.
std::optional<Plan> with_best_mesh(const ModelLayout& model, const Machine& machine,
                                   PlanRequest request) {
  const std::map<int, double> seconds = compare_meshes(model, machine, request);
  if (seconds.empty()) return std::nullopt;
  const double best = std::ranges::min(std::views::values(seconds));
  request.shard_ranks = std::ranges::find_if(seconds, [best](const auto& it) {
                          return it.second <= 1.02 * best;
                        })->first;
  std::optional<Plan> plan = fastest(model, machine, request);
  if (plan) plan->seconds_by_mesh = seconds;
  return plan;
}

}  // namespace

DoesNotFit::DoesNotFit(std::string its_shortfall, std::vector<std::string> its_remedies)
    : InputError(its_shortfall,
                 its_remedies.empty()
                     ? " No one change is enough: lower data.sequence_length, raise the budgets "
                       "and set memory.nvme_paths"
                     : " Any one of these fits:\n  " + join(its_remedies, "\n  ")),
      shortfall(std::move(its_shortfall)),
      remedies(std::move(its_remedies)) {}

Plan make_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
  require_valid_mesh(model, machine.ranks, request);
  std::optional<Plan> plan = with_best_mesh(model, machine, request);
  if (!plan) plan = fastest(model, machine, request);
  if (!plan) refuse(model, machine, request);
  plan->generation.gathered =
      plan->generation.sequences > 0 && has_room_to_gather(model, machine, *plan);
  if (model.expert_parallel > 1 && plan->generation.sequences > 0 && !plan->generation.gathered) {
    throw InputError("under train.expert_parallel, generation needs all weights on each device, ",
                     "and they do not fit. Remove that key, or quantize the base");
  }
  if (plan->autograd) {
    // A CPU's device and host may be one memory.
    plan->autograd->device_bytes += least(0, machine.budgets[Tier::kDevice], [&](int64_t more) {
      TierBytes bytes = predict_bytes(model, *plan);
      bytes[Tier::kDevice] += more + 1;
      return !machine.holds(bytes);
    });
  }
  const TierBytes bytes = predict_bytes(model, *plan);
  plan->spare_host_bytes = machine.room(Tier::kHost, bytes) - bytes[Tier::kHost];
  if (plan->autograd) {
    plan->autograd->host_bytes = plan->spare_host_bytes / 4 * 3;
    plan->spare_host_bytes -= plan->autograd->host_bytes;
  }
  return *plan;
}

bool has_plan(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
  try {
    require_valid_mesh(model, machine.ranks, request);
    return any_fit(model, machine, request);
  } catch (const InputError&) {
    return false;
  }
}

bool is_better_untiled(const ModelLayout& tiled, const ModelLayout& untiled, const Machine& machine,
                       const PlanRequest& request) {
  if (!request.data || request.data->usual.longest > tiled.tile_tokens * tiled.sequence_parallel)
    return false;
  Plan one_row{.device = machine.device,
               .data = StepSizes::of_full_rows(untiled, 1, untiled.sequence_parallel)};
  set_activation_policies(untiled, StashPolicy::kRecompute, StashPolicy::kHost, one_row);
  return predict_tensor_bytes(untiled, one_row) <= machine.budgets[Tier::kDevice] / 3 &&
         has_plan(untiled, machine, request);
}

bool has_room_to_gather(const ModelLayout& model, const Machine& machine, Plan plan) {
  plan.generation.gathered = true;
  return !model.has_hooks && machine.holds(predict_bytes(model, plan));
}

}  // namespace sluice::plan
