#include "src/plan/lanes.h"

#include <algorithm>

#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

// One copying in, one computing, one copying out.
constexpr int kGpuLanes = 3;
// Enough requests in flight to keep a disk busy, while as many lanes again compute.
constexpr int kDiskLanes = 4;

PipelineShape update_shape(const ModelLayout& model, const Machine& machine, const Plan& plan) {
  bool on_device = false;
  bool on_cores = false;
  bool disk = false;
  PipelineShape shape;
  for (const int unit : model.trained_units()) {
    const auto all_on = [&](Tier tier) {
      const Placement& placement = plan.units[unit];
      return placement.weights == tier && placement.optimizer == tier &&
             plan.gradient_tier(unit) == tier;
    };
    const bool shared = update_sites(model, plan, unit) == Job::Sites::kEither;
    (shared ? on_cores : on_device) = true;
    disk = disk || plan.updates_from_disk(unit);
    shape.host_lanes_stage = shape.host_lanes_stage || (shared && !all_on(Tier::kHost));
    shape.device_lanes_stage = shape.device_lanes_stage || !all_on(Tier::kDevice);
  }
  shape.device_lanes_use_disk = disk;

  const bool gpu = machine.device == DeviceKind::kCuda;
  // The thread that launches kernels keeps a core, or the GPU would wait for the scheduler.
  const int cores = gpu && machine.threads > 2 ? machine.threads - 1 : machine.threads;
  if (on_cores) shape.host_lanes = disk ? cores + kDiskLanes : cores;
  const int cpu_lanes = on_device ? machine.threads : 1;
  shape.device_lanes = gpu ? kGpuLanes : cpu_lanes;
  return shape;
}

void fit(PipelineShape& shape, const ModelLayout& model, const Machine& machine, int shards) {
  // A lane need not hold more than the largest shard with all its state.
  constexpr int64_t kBytesPerElement = 16;
  int64_t largest = 0;
  for (const UnitLayout& unit : model.units) {
    largest = std::max(largest, unit.shard_elements(shards) * kBytesPerElement);
  }
  // A chunk must have whole pages of scales.
  const bool has_scales = std::ranges::any_of(
      model.units, [](const UnitLayout& unit) { return unit.format.state == StateFormat::kInt8; });
  const int64_t least = has_scales ? kMiB : PipelineShape::kMinLaneBytes;
  shape.lane_bytes = kLaneBytes;
  const auto too_large = [&](Tier tier) {
    return shape.staging_bytes(tier) > machine.budgets[tier] / 16;
  };
  while (shape.lane_bytes > least &&
         (shape.lane_bytes > largest || too_large(Tier::kHost) || too_large(Tier::kDevice))) {
    shape.lane_bytes /= 2;
  }
  while (shape.host_lanes > 1 && too_large(Tier::kHost)) --shape.host_lanes;
  while (shape.device_lanes > 1 && too_large(Tier::kDevice)) --shape.device_lanes;
}

}  // namespace

Job::Sites update_sites(const ModelLayout& model, const Plan& plan, int unit) {
  const Placement& placement = plan.units[unit];
  if (placement.optimizer == Tier::kDevice) return Job::Sites::kDevice;
  if (plan.device != DeviceKind::kCuda || plan.updates_from_disk(unit)) return Job::Sites::kEither;

  // Both sites wait for the link to the host, so the cores help only by putting less on it.
  int64_t for_cores = 0;
  int64_t for_gpu = state_bytes(model, plan, unit);
  (placement.weights == Tier::kDevice ? for_cores : for_gpu) +=
      shard_place(model, plan, Space::kWeights, unit).end();
  if (plan.gradient_tier(unit) == Tier::kDevice) {
    for_cores += shard_place(model, plan, Space::kGradients, unit).end();
  }
  return for_cores > for_gpu ? Job::Sites::kDevice : Job::Sites::kEither;
}

void choose_lanes(const ModelLayout& model, const Machine& machine, Plan& plan) {
  plan.update_lanes = update_shape(model, machine, plan);
  const int least = machine.budgets[Tier::kNvme] > 0 ? kDiskLanes : 1;
  plan.transfer_lanes = {.host_lanes = std::clamp(machine.threads, least, kMaxTransferLanes),
                         .host_lanes_stage = true};
  fit(plan.update_lanes, model, machine, plan.mesh.shards);
  fit(plan.transfer_lanes, model, machine, plan.mesh.shards);
}

}  // namespace sluice::plan
