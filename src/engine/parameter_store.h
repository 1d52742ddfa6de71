#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "sluice/scaler/sharded_grad_scaler.h"
#include "src/engine/executor.h"
#include "src/engine/shards.h"
#include "src/kernels/tensor.h"

namespace sluice::engine {

struct StepSettings {
  double lr = 0;
  // What this rank has added up, such as its part of the loss. It is asked once the last
  // micro-batch has reached the end, and is equally long on all ranks.
  std::function<std::vector<double>()> totals;
  bool apply = true;  // else the step changes nothing
  // Without them every parameter is updated, with the store's config and `lr`.
  std::optional<UpdatedRanges> ranges;
};

// Equal on all ranks, but for the last two.
struct StepResult {
  float grad_norm = 0;  // unscaled, before clipping
  bool applied = false;
  // Under backward overlap, a gradient that is not finite although the loss is comes too late to
  // skip the step. Some units are then a step ahead of the others.
  bool partly_applied = false;
  ScaleOutcome scale = ScaleOutcome::kClean;
  std::optional<int> non_finite_unit;  // the first, in the order of backward
  std::vector<double> totals;          // summed over the ranks
  int64_t collective_bytes = 0;        // that this rank received
  Stalls stalls{};
};

// ZeRO-3 on one rank: its shard of every unit's weights, gradient and optimizer state, wherever the
// plan puts them. It computes nothing of the model. A driver does, and asks for units as it goes.
//
// One thread uses it, and all but the accessors are collective.
class ParameterStore {
 public:
  struct Resources {
    World& world;
    Device& device;
    const Groups& groups;
    std::vector<std::string> nvme_paths;
    Watchdog* watchdog = nullptr;
    IoFeatures io;
  };

  // Takes all of the plan's memory. The layout and the resources must outlive it.
  ParameterStore(const plan::ModelLayout& layout, const plan::Plan& plan,
                 const OptimizerConfig& optimizer, const ScalerConfig& scaler,
                 const Resources& resources);

  // Gradients are handed in between these two, multiplied by scaler().scale(). The second returns
  // once the norm is known. The update goes on, and whatever needs a unit waits for its own.
  void begin_step(StepSettings settings);
  StepResult finish_step();

  // Submits operations that acquire units ahead of their use, compute with them, hand in their
  // gradients and release them. After an exception the store keeps `compute`, whose tensors may
  // still be in flight.
  void submit(const plan::Schedule& schedule, std::unique_ptr<Compute> compute);
  // Acquires one unit's whole weights at once, in LibTorch's memory unless they rest whole on the
  // device. Letting go of the tensor releases them. They are stale after the next step.
  at::Tensor acquire(int unit);
  // Keeps this rank's slice of what acquire() has given for a frozen unit, once all ranks have
  // changed that alike.
  void write_back(int unit, const at::Tensor& whole);
  // For a block that is running: slice m of the result is this rank's slice of member m's tensor,
  // within its sequence-parallel group.
  at::Tensor all_to_all(const at::Tensor& from);
  // Likewise, as in Executor.
  void exchange(std::span<const Buffer> to, std::span<const Buffer> from) {
    executor_.exchange(to, from);
  }
  // Waits for everything that has been submitted, pending updates included.
  void drain() { executor_.synchronize(); }

  // Whoever makes or computes with tensors on the device holds one.
  kernels::ComputeScope compute_scope() { return {resources_.device, executor_.compute()}; }
  at::Device device() const { return kernels::torch_device(resources_.device); }

  int64_t updates() const { return updates_; }  // applied so far
  void set_updates(int64_t updates) { updates_ = updates; }
  int64_t collective_bytes() const { return executor_.collective_bytes(); }  // received so far
  const plan::ModelLayout& layout() const { return layout_; }
  const plan::Plan& plan() const { return plan_; }
  const plan::Schedules& schedules() const { return schedules_; }
  const OptimizerConfig& optimizer() const { return optimizer_; }
  Storage& storage() { return storage_; }
  const Storage& storage() const { return storage_; }
  Shards& shards() { return shards_; }
  ShardedGradScaler& scaler() { return scaler_; }
  Timeline& timeline() { return executor_.timeline(); }

 private:
  struct Step {
    StepSettings settings;
    std::shared_ptr<StepDecision> decision;
    int64_t bytes_before = 0;  // of collectives

    bool is_decided() const { return decision->decided.event().done(); }
    void decide(bool apply) const;
  };

  void decide_by_loss() const;
  StepResult agree_on(const Step& step);

  const plan::ModelLayout& layout_;
  plan::Plan plan_;
  OptimizerConfig optimizer_;
  Resources resources_;
  ShardedGradScaler scaler_;
  plan::Schedules schedules_;
  Storage storage_;
  std::unique_ptr<Compute> compute_;
  Executor executor_;  // after those two, so that its work ends first
  Shards shards_;
  std::optional<Step> step_;
  int64_t updates_ = 0;
};

}  // namespace sluice::engine
