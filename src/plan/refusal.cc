#include "src/plan/refusal.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "src/plan/candidates.h"
#include "src/plan/memory.h"
#include "src/plan/search.h"

namespace sluice {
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
                         .generation = {request.generation.sequences}};
  if (any_fit(model, machine, free)) {
    found.push_back(str("leave train.micro_batch, train.sweep",
                        request.generation.at_once ? ", train.generation_batch" : "",
                        " and the memory tiers at auto"));
  }

  for (const Tier tier : kTiers) {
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

}  // namespace

void refuse(const ModelLayout& model, const Machine& machine, const PlanRequest& request) {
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
  const std::vector<std::string> ways = remedies(model, machine, request);
  if (ways.empty()) {
    throw InputError(message, " No one change is enough: lower data.sequence_length, raise the ",
                     "budgets and set memory.nvme_paths");
  }
  throw InputError(message, " Any one of these fits:\n  ", join(ways, "\n  "));
}

}  // namespace sluice
