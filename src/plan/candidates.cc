#include "src/plan/candidates.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <optional>
#include <utility>

#include "src/plan/activation_policy.h"
#include "src/plan/lanes.h"
#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

// Backward moves 6 bytes a parameter and computes 4 FLOPs a token with it. Between typical nodes,
// a sweep of fewer tokens than this waits longer for the network than recomputing would take.
constexpr int64_t kNetworkSweepTokens = 32768;
// After a short sweep, little of an update on the host is hidden. In a step of this many tokens a
// rank, the rest takes less time than recomputing would, even on a slow host.
constexpr int64_t kLongStepTokens = 262144;
constexpr int64_t kMaxAutoSweep = 256;

// At most `micro_batch` and `sweep`; where they are the planner's own, evened out.
BatchSplit even_split(int64_t rows, int64_t micro_batch, int64_t sweep,
                      const PlanRequest& request) {
  micro_batch = std::min(micro_batch, rows);
  const int64_t micro_batches = ceil_div(rows, micro_batch);
  sweep = std::min(sweep, micro_batches);
  if (!request.micro_batch) micro_batch = ceil_div(rows, micro_batches);
  if (!request.sweep) sweep = ceil_div(micro_batches, ceil_div(micro_batches, sweep));
  return {rows, micro_batch, narrow<int>(sweep)};
}

std::optional<BatchSplit> halve(const BatchSplit& split, const PlanRequest& request) {
  if (!request.sweep && split.sweep > 1)
    return even_split(split.rows, split.micro_batch, split.sweep / 2, request);
  if (request.micro_batch || split.micro_batch == 1) return std::nullopt;
  return even_split(split.rows, split.micro_batch / 2, request.sweep.value_or(split.sweep),
                    request);
}

// The same sweep in smaller pieces. A second sweep can cost more than halving saves, since
// gradients must then be stored, and in fp32.
std::optional<BatchSplit> narrow_micro_batch(const BatchSplit& split, const PlanRequest& request) {
  if (request.micro_batch || request.sweep || split.micro_batch == 1) return std::nullopt;
  const int64_t micro_batch = split.micro_batch / 2;
  const int64_t sweep = ceil_div(split.micro_batch * split.sweep, micro_batch);
  if (sweep > kMaxAutoSweep) return std::nullopt;
  return even_split(split.rows, micro_batch, sweep, request);
}

class Splitter {
 public:
  Splitter(const ModelLayout& model, const Machine& machine, const PlanRequest& request)
      : model_(model),
        machine_(machine),
        request_(request),
        rows_(ceil_div(request.global_batch, machine.ranks / model.sequence_parallel)),
        units_(std::ssize(model.units)),
        trained_(model.count_trained_parameters() / machine.ranks) {}

  // Short sweeps recompute nothing, so they are faster wherever what they need stays on the device.
  BatchSplit choose() const {
    std::optional<BatchSplit> split = short_sweeps([&](const BatchSplit& it) {
      return bytes_if_all_on(Tier::kDevice, it)[Tier::kDevice] <= machine_.budgets[Tier::kDevice];
    });
    if (!split && model_.tokens_held(rows_) >= kLongStepTokens) {
      split = short_sweeps([&](const BatchSplit& it) { return fits_without_optimizer(it); });
    }
    return split ? *split : long_sweeps();
  }

 private:
  BatchSplit split_of(int64_t micro_batch, int64_t sweep) const {
    return even_split(rows_, micro_batch, sweep, request_);
  }

  // With all state on `tier`, and with nothing or everything recomputed to match.
  TierBytes bytes_if_all_on(Tier tier, const BatchSplit& split) const {
    Plan plan{machine_.device, machine_.ranks, split};
    plan.units.assign(units_, {tier, tier, tier});
    const bool resident = tier == Tier::kDevice;
    set_activation_policies(model_, resident ? StashPolicy::kKeep : StashPolicy::kRecompute,
                            resident ? StashPolicy::kKeep : StashPolicy::kHost, plan);
    TierBytes bytes;
    for (const auto& [place, where] : list_allocations(model_, plan)) {
      const bool counts = where == Tier::kDevice || place.space == Space::kHostSwap;
      if (counts) bytes[where] += footprint(place.end());
    }
    bytes[Tier::kDevice] += predict_tensor_bytes(model_, plan);
    return bytes;
  }

  // With the optimizer's state on the host, and with no GEMM or attention recomputed.
  bool fits_without_optimizer(const BatchSplit& split) const {
    Plan plan{machine_.device, machine_.ranks, split};
    plan.units.assign(units_, {.optimizer = Tier::kHost});
    keep_all_but_the_cheap(model_, plan);
    return machine_.holds(predict_bytes(model_, plan));
  }

  int64_t rows_in(int64_t tokens) const {
    return std::clamp<int64_t>(tokens / model_.tokens_held(1), 1, rows_);
  }

  template <class Predicate>
  BatchSplit longest_sweep(int64_t micro_batch, const Predicate& has_room) const {
    if (request_.sweep) return split_of(micro_batch, *request_.sweep);
    const int64_t most = std::min(ceil_div(rows_, micro_batch), kMaxAutoSweep);
    const int64_t cut = least(
        0, most - 1, [&](int64_t fewer) { return has_room(split_of(micro_batch, most - fewer)); });
    return split_of(micro_batch, most - cut);
  }

  // The largest split that has room, unless it is too small for its GEMMs or to hide collectives.
  template <class Predicate>
  std::optional<BatchSplit> short_sweeps(const Predicate& has_room) const {
    const bool over_network = machine_.device == DeviceKind::kCuda && machine_.spans_nodes();
    const int64_t fewest_rows = over_network && !request_.sweep ? rows_in(kNetworkSweepTokens) : 1;
    const int64_t largest =
        request_.micro_batch.value_or(rows_in(micro_batch_tokens(machine_.device)));
    const int64_t smallest =
        request_.micro_batch.value_or(rows_in(micro_batch_tokens(machine_.device) / 4));
    for (int64_t micro_batch = largest; micro_batch >= smallest; micro_batch /= 2) {
      const BatchSplit split = longest_sweep(micro_batch, has_room);
      if (has_room(split) && split.micro_batch * split.sweep >= fewest_rows) return split;
    }
    return std::nullopt;
  }

  // Weights travel once a sweep, so these are as long as the device and the host allow.
  BatchSplit long_sweeps() const {
    const int64_t budget = machine_.budgets[Tier::kDevice];
    int64_t micro_batch =
        request_.micro_batch.value_or(rows_in(micro_batch_tokens(machine_.device)));
    while (!request_.micro_batch && micro_batch > 1 &&
           bytes_if_all_on(Tier::kHost, split_of(micro_batch, 1))[Tier::kDevice] > budget / 4 * 3) {
      micro_batch /= 2;
    }
    return longest_sweep(micro_batch, [&](const BatchSplit& split) {
      const TierBytes bytes = bytes_if_all_on(Tier::kHost, split);
      // Swapped inputs get a quarter of the host, and the room that narrower gradients leave.
      const DType gradient = Plan{.split = split}.gradient_type(model_);
      const int64_t spared = trained_ * (size_of(DType::kFp32) - size_of(gradient));
      return bytes[Tier::kDevice] <= budget / 10 * 9 &&
             bytes[Tier::kHost] - spared <= std::max(budget, machine_.budgets[Tier::kHost]) / 4;
    });
  }

  const ModelLayout& model_;
  const Machine& machine_;
  const PlanRequest& request_;
  int64_t rows_;
  int64_t units_;
  int64_t trained_;  // parameters of a rank
};

}  // namespace

BatchSplit choose_split(const ModelLayout& model, const Machine& machine,
                        const PlanRequest& request) {
  return Splitter(model, machine, request).choose();
}

std::vector<BatchSplit> with_fallbacks(const BatchSplit& split, const PlanRequest& request) {
  std::vector splits{split};
  for (const auto shrink : {halve, narrow_micro_batch}) {
    for (auto next = shrink(split, request); next; next = shrink(*next, request)) {
      splits.push_back(*next);
    }
  }
  return splits;
}

namespace {

class Placer {
 public:
  Placer(const ModelLayout& model, const Machine& machine, const PlanRequest& request,
         bool gathered)
      : model_(model),
        machine_(machine),
        request_(request),
        gathered_(gathered),
        units_(std::ssize(model.units)) {}

  // Tiers that leave no room for the usual split get a smaller one, not a refusal.
  std::vector<Plan> candidates() const {
    std::vector<Plan> misses;
    for (const BatchSplit& split :
         with_fallbacks(choose_split(model_, machine_, request_), request_)) {
      std::vector<Plan> plans = placements(split, /*threads=*/1);
      if (any_fits(plans)) return with_most_lanes(split).value_or(std::move(plans));
      std::ranges::move(plans, std::back_inserter(misses));
    }
    return misses;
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

  // The cache gets up to a quarter of the device, in steps so large that a budget's jitter is lost.
  GenerationPlan choose_generation() const {
    const GenerationRequest& asked = request_.generation;
    if (asked.sequences == 0) return {};
    const int64_t tokens = micro_batch_tokens(machine_.device) / 2;
    const auto room =
        static_cast<uint64_t>(machine_.budgets[Tier::kDevice] / 4 / cache_bytes(model_));
    const auto most = static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(room, 1)));
    const int64_t sequences =
        std::min({ceil_div(asked.sequences, machine_.ranks), asked.at_once.value_or(most), tokens});
    return {sequences, std::min(tokens, sequences * model_.sequence_length), gathered_};
  }

  // What leaves the device. Each sweep needs weights and gradients, but a step its state only once.
  enum class Evict : uint8_t { kWholeUnits, kOptimizerAlone };

  // In order of preference, with lanes for `threads`.
  std::vector<Plan> placements(const BatchSplit& split, int threads) const {
    Machine machine = machine_;
    machine.threads = threads;
    const Placer placer(model_, machine, request_, gathered_);
    std::vector<Plan> plans;
    for (const StashPolicy inputs : input_policies())
      plans.push_back(placer.place(split, inputs, Evict::kWholeUnits));
    if (split.sweeps() > 1)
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

  // The last `evicted` units leave the device, because the first are needed first after an update.
  // `spilled` of their parts go on to the disk: all optimizer state, then gradients, then weights,
  // which is from the least read to the most.
  Plan arrange(Plan plan, Evict evict, int64_t evicted, int64_t spilled) const {
    const MemoryConfig& memory = request_.memory;
    const std::array roles{std::pair{&Placement::optimizer, memory.optimizer},
                           std::pair{&Placement::gradients, memory.gradients},
                           std::pair{&Placement::weights, memory.weights}};
    plan.units.assign(units_, {});
    for (const auto& [role, asked] : roles) {
      const bool leaves = !asked && (evict == Evict::kWholeUnits || role == &Placement::optimizer);
      for (int64_t unit = units_ - 1; unit >= 0; --unit) {
        if (model_.units[unit].frozen() && role != &Placement::weights) continue;
        Tier& tier = plan.units[unit].*role;
        tier = asked.value_or(Tier::kDevice);
        if (leaves && unit >= units_ - evicted) tier = spilled-- > 0 ? Tier::kNvme : Tier::kHost;
      }
    }
    choose_lanes(model_, machine_, plan);
    return plan;
  }

  Plan place(const BatchSplit& split, StashPolicy inputs, Evict evict) const {
    Plan plan{machine_.device, machine_.ranks, split, request_.overlap};
    plan.generation = choose_generation();
    const bool keep = request_.memory.activations == StashPolicy::kKeep;
    set_activation_policies(model_, keep ? StashPolicy::kKeep : StashPolicy::kRecompute, inputs,
                            plan);
    // The optimizer alone makes way for activations too.
    Plan wanted = plan;
    if (evict == Evict::kOptimizerAlone && !request_.memory.activations)
      set_activation_policies(model_, StashPolicy::kKeep, inputs, wanted);
    const int64_t evicted = least(0, units_, [&](int64_t count) {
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

  const ModelLayout& model_;
  const Machine& machine_;
  const PlanRequest& request_;
  bool gathered_;  // in generation
  int64_t units_;
};

}  // namespace

std::vector<Plan> candidate_plans(const ModelLayout& model, const Machine& machine,
                                  const PlanRequest& request, bool gathered) {
  return Placer(model, machine, request, gathered).candidates();
}

}  // namespace sluice::plan
