#include "src/plan/splitter.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "src/plan/activation_policy.h"
#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

// Backward moves 6 bytes a parameter and computes 4 FLOPs a token with it. Over PCIe or between
// typical nodes, a sweep of fewer tokens than this waits longer than recomputing would take.
constexpr int64_t kSlowLinkSweepTokens = 32768;
// Far from the rates of both PCIe and NVLink, so that no measurement's jitter changes the split.
constexpr double kFastLinkBytes = 100e9;
// After a short sweep, little of an update on the host is hidden. In a step of this many tokens a
// rank, the rest takes less time than recomputing would, even on a slow host.
constexpr int64_t kLongStepTokens = 262144;
constexpr int64_t kMaxAutoSweep = 256;

class Splitter {
 public:
  Splitter(const ModelLayout& model, const Machine& machine, const PlanRequest& request,
           const StepSizes& data)
      : model_(model),
        machine_(machine),
        request_(request),
        data_(data),
        mesh_(request.mesh(model, machine.ranks)),
        fixed_tokens_(request.micro_tokens),
        grain_(data.has_full_rows ? model.row_length() : 1) {
    if (!request.micro_batch) return;
    fixed_rows_ = std::min(*request.micro_batch, data.most_rows);
    const int64_t most = *fixed_rows_ * model.row_length();
    fixed_tokens_ = std::min(most, fixed_tokens_.value_or(most));
  }

  // Short sweeps recompute nothing, so they are faster wherever what they need stays on the device.
  BatchSplit choose() const {
    std::optional<BatchSplit> split =
        short_sweeps([&](const BatchSplit& it) { return fits_on_device(it); });
    if (!split && data_.usual.tokens / model_.sequence_parallel >= kLongStepTokens) {
      split = short_sweeps([&](const BatchSplit& it) { return fits_without_optimizer(it); });
    }
    return split ? *split : long_sweeps();
  }

  std::optional<BatchSplit> halve(const BatchSplit& split) const {
    if (!request_.sweep && split.sweep > 1) return split_of(split.micro_tokens, split.sweep / 2);
    if (!can_shrink(split.micro_tokens)) return std::nullopt;
    return split_of(half_of(split.micro_tokens), request_.sweep.value_or(split.sweep));
  }

  // The same sweep in smaller pieces. A second sweep can cost more than halving saves, since
  // gradients must then be stored, and in fp32.
  std::optional<BatchSplit> shrink_micro_batch(const BatchSplit& split) const {
    if (request_.sweep || !can_shrink(split.micro_tokens)) return std::nullopt;
    const int64_t tokens = half_of(split.micro_tokens);
    const int64_t sweep = split.sweeps == 1 ? split_of(tokens, 1).sweeps
                                            : ceil_div(split.micro_tokens * split.sweep, tokens);
    if (sweep > kMaxAutoSweep) return std::nullopt;
    return split_of(tokens, sweep);
  }

 private:
  int64_t ample_tokens() const {
    return std::max(micro_batch_tokens(machine_.device), model_.ample_tokens);
  }
  bool can_shrink(int64_t micro_tokens) const {
    return !fixed_tokens_ && micro_tokens > data_.usual.longest;
  }
  int64_t half_of(int64_t micro_tokens) const { return micro_tokens / 2 / grain_ * grain_; }

  // Of a micro-batch of which each rank holds about that many.
  int64_t tokens_for(int64_t held) const {
    const int64_t tokens = held * model_.sequence_parallel;
    return data_.has_full_rows ? std::clamp(tokens / grain_ * grain_, grain_, data_.usual.tokens)
                               : tokens;
  }

  // At most these. If all steps are alike, what is the planner's own is evened out.
  BatchSplit split_of(int64_t micro_tokens, int64_t sweep) const {
    BatchSplit split{fixed_rows_, micro_tokens};
    const int64_t micro_batches = split.micro_batches_in(data_.bounds.back());
    sweep = std::min(sweep, micro_batches);
    const int64_t sweeps = ceil_div(micro_batches, sweep);
    if (data_.has_full_rows) {
      if (!fixed_tokens_) split.micro_tokens = ceil_div(data_.most_rows, micro_batches) * grain_;
      if (!request_.sweep) sweep = ceil_div(micro_batches, sweeps);
    }
    split.sweep = narrow<int>(sweep);
    split.sweeps = narrow<int>(sweeps);
    return split;
  }

  SweepSize usual_sweep(const BatchSplit& split) const {
    return split.sweep_in(data_.usual, model_);
  }
  // At its smallest, with its inputs kept or swapped.
  ActivationPlan largest_sweep(const BatchSplit& split, StashPolicy inputs) const {
    return uniform_activations(model_, split.sweep_in(data_.bounds.back(), model_),
                               StashPolicy::kRecompute, inputs);
  }

  Plan trial(const BatchSplit& split, Placement placement,
             std::vector<ActivationPlan> activations) const {
    return {.device = machine_.device,
            .mesh = mesh_,
            .split = split,
            .units = std::vector(model_.units.size(), placement),
            .activations = std::move(activations),
            .data = data_};
  }

  // With nothing recomputed in a usual step.
  bool fits_on_device(const BatchSplit& split) const {
    const Plan plan = trial(
        split, {},
        {uniform_activations(model_, usual_sweep(split), StashPolicy::kKeep, StashPolicy::kKeep),
         largest_sweep(split, StashPolicy::kKeep)});
    return predict_bytes(model_, plan)[Tier::kDevice] <= machine_.budgets[Tier::kDevice];
  }

  // With the optimizer's state on the host, and with no GEMM or attention recomputed in a usual
  // step.
  bool fits_without_optimizer(const BatchSplit& split) const {
    return machine_.holds(
        predict_bytes(model_, trial(split, {.optimizer = Tier::kHost},
                                    {keep_all_but_the_cheap(model_, usual_sweep(split)),
                                     largest_sweep(split, StashPolicy::kKeep)})));
  }

  // With all state on the host. Only the swapped activations count there.
  TierBytes bytes_if_offloaded(const BatchSplit& split, ActivationPlan activations) const {
    const Plan plan =
        trial(split, {Tier::kHost, Tier::kHost, Tier::kHost}, {std::move(activations)});
    TierBytes bytes;
    for (const auto& [place, where] : list_allocations(model_, plan)) {
      const bool counts = where == Tier::kDevice || place.space == Space::kHostSwap;
      if (counts) bytes[where] += footprint(place.end());
    }
    bytes[Tier::kDevice] += predict_tensor_bytes(model_, plan);
    return bytes;
  }

  template <class Predicate>
  BatchSplit longest_sweep(int64_t micro_tokens, const Predicate& has_room) const {
    if (request_.sweep) return split_of(micro_tokens, *request_.sweep);
    const int64_t most = std::min<int64_t>(split_of(micro_tokens, 1).sweeps, kMaxAutoSweep);
    const int64_t cut = least(
        0, most - 1, [&](int64_t fewer) { return has_room(split_of(micro_tokens, most - fewer)); });
    return split_of(micro_tokens, most - cut);
  }

  bool gathers_slowly() const {
    return machine_.device == DeviceKind::kCuda && mesh_.shards > 1 &&
           (machine_.members_on_a_node(mesh_.shards) < mesh_.shards ||
            machine_.rates.node_collective_bytes < kFastLinkBytes);
  }

  // The largest split that has room, unless it is too small for its GEMMs or to hide collectives.
  template <class Predicate>
  std::optional<BatchSplit> short_sweeps(const Predicate& has_room) const {
    const int64_t fewest =
        gathers_slowly() && !request_.sweep ? tokens_for(kSlowLinkSweepTokens) : 0;
    const int64_t ample = ample_tokens();
    const int64_t smallest = fixed_tokens_.value_or(tokens_for(ample / 4));
    for (int64_t tokens = fixed_tokens_.value_or(tokens_for(ample)); tokens >= smallest;
         tokens = half_of(tokens)) {
      const BatchSplit split = longest_sweep(tokens, has_room);
      if (has_room(split) && (split.sweeps == 1 || split.micro_tokens * split.sweep >= fewest))
        return split;
    }
    return std::nullopt;
  }

  // Weights travel once a sweep, so these are as long as the device and the host allow.
  BatchSplit long_sweeps() const {
    const int64_t budget = machine_.budgets[Tier::kDevice];
    const auto is_too_large = [&](const BatchSplit& split) {
      const ActivationPlan usual = uniform_activations(model_, usual_sweep(split),
                                                       StashPolicy::kRecompute, StashPolicy::kHost);
      return bytes_if_offloaded(split, usual)[Tier::kDevice] > budget / 4 * 3;
    };
    int64_t tokens = fixed_tokens_.value_or(tokens_for(ample_tokens()));
    while (can_shrink(tokens) && is_too_large(split_of(tokens, 1))) tokens = half_of(tokens);

    const int64_t trained = model_.count_trained_parameters() / mesh_.shards;
    return longest_sweep(tokens, [&](const BatchSplit& split) {
      const TierBytes bytes = bytes_if_offloaded(split, largest_sweep(split, StashPolicy::kHost));
      // Swapped inputs get a quarter of the host, and the room that narrower gradients leave.
      const DType gradient = Plan{.split = split}.gradient_type(model_);
      const int64_t spared = trained * (size_of(DType::kFp32) - size_of(gradient));
      return bytes[Tier::kDevice] <= budget / 10 * 9 &&
             bytes[Tier::kHost] - spared <= std::max(budget, machine_.budgets[Tier::kHost]) / 4;
    });
  }

  const ModelLayout& model_;
  const Machine& machine_;
  const PlanRequest& request_;
  const StepSizes& data_;
  Mesh mesh_;
  std::optional<int64_t> fixed_rows_;  // of a micro-batch, by the user
  std::optional<int64_t> fixed_tokens_;
  int64_t grain_;  // the planner's own micro-batches are a multiple of this many tokens
};

}  // namespace

std::vector<BatchSplit> candidate_splits(const ModelLayout& model, const Machine& machine,
                                         const PlanRequest& request, const StepSizes& data) {
  const Splitter splitter(model, machine, request, data);
  std::vector splits{splitter.choose()};
  for (const auto shrink : {&Splitter::halve, &Splitter::shrink_micro_batch}) {
    for (auto next = (splitter.*shrink)(splits[0]); next; next = (splitter.*shrink)(*next)) {
      splits.push_back(*next);
    }
  }
  return splits;
}

BatchSplit split_for_hooks(const ModelLayout& model, const Machine& machine,
                           const PlanRequest& request, int64_t room) {
  constexpr int64_t kHiddenStatesInRoom = 80;  // a layer saves about twenty
  constexpr int64_t kTokensPerSweep = 128 * kKiB;
  const int64_t hidden = std::max<int64_t>(1, model.blocks[0].output_bytes_per_token);
  const auto fitting = static_cast<int64_t>(
      std::bit_floor(std::max<uint64_t>(1, room / kHiddenStatesInRoom / hidden)));
  const int64_t tokens =
      request.micro_batch
          ? *request.micro_batch * model.row_length()
          : request.micro_tokens.value_or(std::min(fitting, micro_batch_tokens(machine.device)));
  const int64_t sweep = std::clamp<int64_t>(kTokensPerSweep / tokens, 1, kMaxSweep);
  return {request.micro_batch, tokens, narrow<int>(request.sweep.value_or(sweep)), /*sweeps=*/2};
}

}  // namespace sluice::plan
