#include "src/plan/batch_split.h"

#include <algorithm>
#include <optional>

#include "src/plan/activation_policy.h"
#include "src/plan/memory.h"
#include "src/plan/search.h"

namespace sluice {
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

}  // namespace sluice
