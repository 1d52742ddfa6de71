#include "src/plan/workspace.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>

#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

using Holds = Lease::Holds;

// The phases at which a unit is used, in order.
struct Uses {
  std::vector<int> read;
  std::vector<int> differentiated;
};

std::vector<Uses> list_uses(const ModelLayout& model) {
  const Phases phases(model);
  std::vector<Uses> uses(model.units.size());
  for (int phase = 0; phase < phases.count(); ++phase) {
    const BlockLayout& block = model.blocks[phases.block(phase)];
    for (const int unit : block.units) {
      if (phase <= phases.head() || block.backward_reads_weights) uses[unit].read.push_back(phase);
      if (phase >= phases.head()) uses[unit].differentiated.push_back(phase);
    }
  }
  return uses;
}

// Frozen weights wait for no update, so the link need not rest while others compute in place. Each
// sets out as soon as the one before it is in use, which holds no more than two at once.
void fetch_frozen_weights_early(const ModelLayout& model, std::vector<Lease>& leases) {
  const auto is_frozen = [&](const Lease& it) { return model.units[it.place.unit].frozen(); };
  std::vector<bool> in_use(Phases(model).count());
  for (const Lease& lease : leases | std::views::filter(is_frozen))
    std::fill(in_use.begin() + lease.first_use, in_use.begin() + lease.last_use + 1, true);
  for (Lease& lease : leases | std::views::filter(is_frozen)) {
    while (lease.begin() > 0 && !in_use[lease.begin()]) ++lease.lead;
  }
}

std::vector<Lease> list_leases(const ModelLayout& model, const Plan& plan) {
  if (model.has_hooks) return {};
  const std::vector<Uses> uses = list_uses(model);
  std::vector<Lease> leases;
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    const int64_t shard = model.units[unit].shard_elements(plan.mesh.shards);
    const int gathered = plan.gathered_shards(model.units[unit]);
    const auto lease = [&](Holds holds, int first, int last, DType dtype, int64_t elements) {
      const Place place{.elements = elements, .dtype = dtype, .unit = unit};
      const bool is_fetched = holds == Holds::kWeights || plan.keeps_running_sum() ||
                              (holds == Holds::kGradient && plan.resumes_sum_for_replicas());
      leases.push_back({holds, first, last, place, is_fetched ? 1 : 0});
    };
    const size_t others = leases.size();
    for (const int phase : plan.computes_in_place(unit) ? std::vector<int>() : uses[unit].read) {
      // Weights that would be prefetched again as soon as they were released stay instead.
      if (leases.size() > others && phase <= leases.back().last_use + 2) {
        leases.back().last_use = phase;
      } else {
        const Place own = shard_place(model, plan, Space::kWeights, unit);
        lease(Holds::kWeights, phase, phase, own.dtype, own.elements * gathered);
      }
    }
    if (model.units[unit].frozen()) continue;
    const int last = uses[unit].differentiated.back();
    lease(Holds::kGradient, uses[unit].differentiated.front(), last, DType::kFp32,
          shard * gathered);
    if (plan.sums_in_place(unit))
      leases.back().place = shard_place(model, plan, Space::kGradients, unit);
    const bool rests_here = plan.stores_gradients() && plan.units[unit].gradients == Tier::kDevice;
    if (plan.gradient_type(model) != DType::kFp32 && !rests_here) {
      lease(Holds::kRounded, last, last, plan.gradient_type(model), shard);
    }
  }
  fetch_frozen_weights_early(model, leases);
  return leases;
}

int64_t bytes_of(const Lease& lease) {
  const Place& place = lease.place;
  return place.space == Space::kWorkspace ? footprint(place.end() - place.offset) : 0;
}

}  // namespace

// Largest first, each at the lowest offset that is free for all of its phases.
Workspace::Workspace(const ModelLayout& model, const Plan& plan)
    : leases(list_leases(model, plan)) {
  std::ranges::stable_sort(leases, std::greater<>(), bytes_of);
  for (auto lease = leases.begin(); lease != leases.end(); ++lease) {
    std::vector<std::pair<int64_t, int64_t>> taken;
    for (auto other = leases.begin(); other != lease; ++other) {
      if (other->begin() <= lease->end() && lease->begin() <= other->end()) {
        taken.emplace_back(other->place.offset, other->place.offset + bytes_of(*other));
      }
    }
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [from, to] : taken) {
      if (offset + bytes_of(*lease) > from) offset = std::max(offset, to);
    }
    lease->place.offset = offset;
    bytes = std::max(bytes, offset + bytes_of(*lease));
  }
}

const Lease* Workspace::find(Holds holds, int unit, int phase) const {
  const auto lease = std::ranges::find_if(leases, [&](const Lease& it) {
    return it.place.unit == unit && it.holds == holds && it.first_use <= phase &&
           phase <= it.last_use;
  });
  return lease == leases.end() ? nullptr : &*lease;
}

}  // namespace sluice::plan
