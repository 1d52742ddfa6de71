// Loss scaling for gradients that are sharded over ranks, and may be offloaded to the CPU.
//
// With tensors, as in PyTorch:
//
//   ShardedGradScaler scaler({}, *device, *group);
//   scaler.scale(loss).backward();
//   scaler.unscale(gradients);  // only to clip or read them first
//   scaler.step(gradients, [&] { optimizer.step(); });
//   scaler.update();
//
// With no tensors, for a caller that checks and unscales gradients in kernels of its own:
//
//   backward(scaler.scale());
//   scaler.reduce(squared_norms);
//   scaler.update(/*overflow=*/!all_finite(squared_norms));
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "sluice/core/device.h"
#include "sluice/core/json.h"
#include "sluice/dist/communicator.h"
#include "sluice/scaler/config.h"
#include "sluice/scaler/loss_scale.h"
#include "sluice/scaler/record_reducer.h"

namespace at {
class Tensor;
}

namespace sluice {

// Belongs to the thread that issues the group's collectives. All ranks make the same calls.
class ShardedGradScaler {
 public:
  // Flags are reduced on `device`, whose memory `group` works on. Both must outlive the scaler.
  // One that is not `enabled` has a fixed scale of 1, and leaves tensors alone.
  ShardedGradScaler(const ScalerConfig& config, Device& device, Communicator& group,
                    bool enabled = true);

  bool enabled() const { return enabled_; }
  float scale() const { return policy_.scale(); }

  // Sums `host_values` over the ranks, in place, by way of the device: see RecordReducer.
  // Collective and blocking, whether enabled or not.
  void reduce(std::span<double> host_values) { reducer_.sum(host_values); }
  // Ends a step. `overflow` must be the same on every rank.
  ScaleOutcome update(bool overflow);

  // An empty object if not enabled. Loading that, or into such a scaler, changes nothing.
  Json state() const;
  void load_state(const Json& state);

  // The tensor API. Only programs that call it need LibTorch.

  at::Tensor scale(const at::Tensor& loss) const;
  // Divides this rank's `gradients` by the scale, in place, and learns whether any rank's are not
  // finite. They may be on any mix of devices, undefined, or none at all: the collective is the
  // same. Blocking, and at most once a step.
  void unscale(std::span<const at::Tensor> gradients);
  // Unscales, unless that is done, and calls `apply` if no rank overflowed. Returns whether it did.
  bool step(std::span<const at::Tensor> gradients, const std::function<void()>& apply);
  // Ends a step with what unscale() found.
  ScaleOutcome update();

 private:
  bool enabled_;
  Device& device_;
  LossScale policy_;
  RecordReducer reducer_;
  std::optional<bool> overflow_;  // known from unscale() until update()
  bool stepped_ = false;
};

}  // namespace sluice
