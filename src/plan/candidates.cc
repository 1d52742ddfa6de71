#include "src/plan/candidates.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iterator>
#include <numbers>
#include <numeric>
#include <optional>
#include <utility>

#include "src/plan/activation_policy.h"
#include "src/plan/lanes.h"
#include "src/plan/memory.h"
#include "src/plan/splitter.h"

namespace sluice::plan {
namespace {

// The order in which units leave the device. It begins with the last, because the first are needed
// first after an update. Frozen weights wait for no update, only for the link. So they leave evenly
// over the depth, and the link brings one layer while others compute in place.
std::vector<int> eviction_order(const ModelLayout& model) {
  std::vector<int> order(model.units.size());
  std::iota(order.rbegin(), order.rend(), 0);
  int64_t more_frozen_than_trained = 0;
  for (const UnitLayout& unit : model.units)
    more_frozen_than_trained += unit.frozen() ? unit.elements : -unit.elements;
  if (more_frozen_than_trained <= 0) return order;

  // Multiples of the golden ratio are spread evenly, however many are taken. Nothing hides the
  // first block's fetch, so that block leaves last.
  std::vector<double> turns(order.size(), 1);
  const int head = narrow<int>(model.blocks.size()) - 1;
  for (int block = head; block >= 0; --block) {
    const double turn = block == 0 ? 1 : std::fmod((head - block) * std::numbers::phi, 1);
    for (const int unit : model.blocks[block].units) turns[unit] = turn;
  }
  std::ranges::stable_sort(order, {}, [&](int unit) { return turns[unit]; });
  return order;
}

class Placer {
 public:
  Placer(const ModelLayout& model, const Machine& machine, const PlanRequest& request,
         bool gathered)
      : model_(model),
        machine_(machine),
        request_(request),
        data_(request.data.value_or(
            StepSizes::of_full_rows(model, request.global_batch, machine.ranks))),
        gathered_(gathered),
        order_(eviction_order(model)) {}

  // Tiers that leave no room for the usual split get a smaller one, not a refusal.
  std::vector<Plan> candidates() const {
    std::vector<Plan> misses;
    for (const BatchSplit& split : candidate_splits(model_, machine_, request_, data_)) {
      std::vector<Plan> plans = placements(split, /*threads=*/1);
      if (any_fits(plans)) return with_most_lanes(split).value_or(std::move(plans));
      std::ranges::move(plans, std::back_inserter(misses));
    }
    return misses;
  }

  // Nothing is known of the activations. They get a third of the device, unless the state needs it.
  std::vector<Plan> candidates_for_hooks() const {
    std::vector<Plan> plans;
    Placer placer = *this;
    for (const int parts : {3, 6, 12}) {
      const int64_t room = machine_.budgets[Tier::kDevice] / parts;
      placer.autograd_ = {room};
      const BatchSplit split = split_for_hooks(model_, machine_, request_, room);
      plans = placer.with_most_lanes(split).value_or(placer.placements(split, /*threads=*/1));
      if (any_fits(plans)) break;
    }
    return plans;
  }

 private:
  bool any_fits(const std::vector<Plan>& plans) const {
    return std::ranges::any_of(
        plans, [&](const Plan& plan) { return machine_.holds(predict_bytes(model_, plan)); });
  }

  // Each thread's lanes take memory. Where that is short, the lanes give way and not the split.
  std::optional<std::vector<Plan>> with_most_lanes(const BatchSplit& split) const {
    for (int threads = machine_.threads; threads > 1; threads /= 2) {
      if (std::vector<Plan> plans = placements(split, threads); any_fits(plans)) return plans;
    }
    return std::nullopt;
  }

  // The cache gets half of what the whole weights leave of the device, within bounds, and in steps
  // so large that a budget's jitter is lost. Its pages serve more sequences than it has room for at
  // the full length, since few get that long. A pass over prompts takes no more than the cache.
  GenerationPlan choose_generation() const {
    constexpr int64_t kOversubscription = 4;
    const GenerationRequest& asked = request_.generation;
    if (asked.sequences == 0) return {};
    const int64_t budget = machine_.budgets[Tier::kDevice];
    const int64_t room = std::clamp((budget - weight_bytes(model_)) / 2, budget / 8, budget / 3);
    const auto most = narrow<int64_t>(
        std::bit_floor(narrow<uint64_t>(std::max<int64_t>(room / cache_bytes(model_), 1))));
    int64_t tokens = micro_batch_tokens(machine_.device) / 2;
    const int64_t sequences =
        std::min({ceil_div(asked.sequences, machine_.ranks), tokens,
                  asked.at_once.value_or(model_.has_hooks ? most : kOversubscription * most)});
    tokens = std::min(tokens, sequences * model_.sequence_length);
    if (model_.has_hooks) return {sequences, sequences, tokens, gathered_};
    const int64_t fewest = std::max(sequences, model_.sequence_length);
    while (tokens / 2 >= fewest && prefill_bytes(model_, tokens) > room) tokens /= 2;
    return {sequences, std::min(sequences, most), tokens, gathered_};
  }

  // What leaves the device. Each sweep needs weights and gradients, but a step its state only once.
  enum class Evict : uint8_t { kWholeUnits, kOptimizerAlone };

  // In order of preference, with lanes for `threads`.
  std::vector<Plan> placements(const BatchSplit& split, int threads) const {
    Machine machine = machine_;
    machine.threads = threads;
    Placer placer(model_, machine, request_, gathered_);
    placer.autograd_ = autograd_;
    std::vector<Plan> plans;
    for (const StashPolicy inputs : input_policies()) {
      Plan plan = placer.place(split, inputs, Evict::kWholeUnits);
      std::optional<Plan> fuller = placer.with_state_brought_back(plan);
      plans.push_back(std::move(plan));
      if (fuller) plans.push_back(std::move(*fuller));
    }
    if (split.sweeps > 1)
      plans.push_back(placer.place(split, input_policies()[0], Evict::kOptimizerAlone));
    return plans;
  }

  // For the entries that cannot be recomputed, in order of preference.
  std::vector<StashPolicy> input_policies() const {
    const std::optional<StashPolicy> asked = request_.memory.activations;
    if (asked) return {asked == StashPolicy::kRecompute ? StashPolicy::kKeep : *asked};
    if (machine_.budgets[Tier::kNvme] == 0) return {StashPolicy::kKeep, StashPolicy::kHost};
    return {StashPolicy::kKeep, StashPolicy::kHost, StashPolicy::kNvme};
  }

  // `evicted` units leave the device, and `spilled` of their parts go on to the disk: all optimizer
  // state, then gradients, then weights, which is from the least read to the most.
  Plan arrange(Plan plan, Evict evict, int64_t evicted, int64_t spilled) const {
    const MemoryConfig& memory = request_.memory;
    const std::array roles{std::pair{&Placement::optimizer, memory.optimizer},
                           std::pair{&Placement::gradients, memory.gradients},
                           std::pair{&Placement::weights, memory.weights}};
    plan.units.assign(order_.size(), {});
    for (const auto& [role, asked] : roles) {
      const bool leaves = !asked && (evict == Evict::kWholeUnits || role == &Placement::optimizer);
      for (int64_t turn = 0; turn < std::ssize(order_); ++turn) {
        const int unit = order_[turn];
        if (model_.units[unit].frozen() && role != &Placement::weights) continue;
        Tier& tier = plan.units[unit].*role;
        tier = asked.value_or(Tier::kDevice);
        if (leaves && turn < evicted) tier = spilled-- > 0 ? Tier::kNvme : Tier::kHost;
      }
    }
    choose_lanes(model_, machine_, plan);
    return plan;
  }

  Plan place(const BatchSplit& split, StashPolicy inputs, Evict evict) const {
    // Under hooks no update can begin during backward, since another one may follow it.
    const bool waits = model_.has_hooks && request_.overlap == Overlap::kBackward;
    Plan plan{machine_.device, request_.mesh(model_, machine_.ranks), split,
              waits ? Overlap::kForward : request_.overlap};
    plan.generation = choose_generation();
    plan.data = data_;
    plan.autograd = autograd_;
    const bool keep = request_.memory.activations == StashPolicy::kKeep;
    set_activation_policies(model_, keep ? StashPolicy::kKeep : StashPolicy::kRecompute, inputs,
                            plan);
    // The optimizer alone makes way for activations too.
    Plan wanted = plan;
    if (evict == Evict::kOptimizerAlone && !request_.memory.activations) {
      ActivationPlan& usual = wanted.activations.front();
      usual = uniform_activations(model_, usual.size, StashPolicy::kKeep, inputs);
    }
    const int64_t evicted = least(0, std::ssize(order_), [&](int64_t count) {
      return predict_bytes(model_, arrange(wanted, evict, count, 0))[Tier::kDevice] <=
             machine_.budgets[Tier::kDevice];
    });
    const int64_t most_spilled = machine_.budgets[Tier::kNvme] > 0 ? 3 * evicted : 0;
    const int64_t spilled = least(0, most_spilled, [&](int64_t count) {
      const TierBytes bytes = predict_bytes(model_, arrange(plan, evict, evicted, count));
      return bytes[Tier::kHost] <= machine_.room(Tier::kHost, bytes);
    });
    return arrange(plan, evict, evicted, spilled);
  }

  // The room that is too small for the next whole unit may hold the optimizer state of some, which
  // the host then need not update. Empty if it holds none.
  std::optional<Plan> with_state_brought_back(Plan plan) const {
    if (request_.memory.optimizer) return std::nullopt;
    const int64_t spare =
        machine_.budgets[Tier::kDevice] - predict_bytes(model_, plan)[Tier::kDevice];
    int64_t taken = 0;
    for (const int unit : model_.trained_units()) {
      const int64_t bytes = state_bytes(model_, plan, unit);
      if (plan.units[unit].optimizer == Tier::kDevice || taken + bytes > spare) continue;
      plan.units[unit].optimizer = Tier::kDevice;
      taken += bytes;
    }
    if (taken == 0) return std::nullopt;
    choose_lanes(model_, machine_, plan);
    return plan;
  }

  const ModelLayout& model_;
  const Machine& machine_;
  const PlanRequest& request_;
  StepSizes data_;
  bool gathered_;  // in generation
  std::vector<int> order_;
  std::optional<Plan::AutogradRoom> autograd_;
};

}  // namespace

// Each part of the experts must be whole shards.
std::vector<int> possible_shards(const ModelLayout& model, int ranks) {
  std::vector<int> possible;
  for (int shards = 1; shards <= ranks; ++shards) {
    const auto divides = [shards](const UnitLayout& unit) {
      return unit.parts == 1 ||
             (shards % unit.parts == 0 && unit.elements % (shards * kAlignment) == 0);
    };
    if (ranks % shards == 0 && std::ranges::all_of(model.units, divides))
      possible.push_back(shards);
  }
  return possible;
}

std::vector<Plan> candidate_plans(const ModelLayout& model, const Machine& machine,
                                  PlanRequest request, bool gathered) {
  if (!request.shard_ranks) request.shard_ranks = possible_shards(model, machine.ranks).back();
  const Placer placer(model, machine, request, gathered && !model.has_hooks);
  return model.has_hooks ? placer.candidates_for_hooks() : placer.candidates();
}

}  // namespace sluice::plan
