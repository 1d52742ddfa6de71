#include "src/engine/parameter_store.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "src/optim/gradient.h"

namespace sluice::engine {
namespace {

bool all_finite(const std::vector<double>& values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

}  // namespace

ParameterStore::ParameterStore(const plan::ModelLayout& layout, const plan::Plan& plan,
                               const OptimizerConfig& optimizer, const ScalerConfig& scaler,
                               const Resources& resources)
    : layout_(layout),
      plan_(plan),
      optimizer_(optimizer),
      resources_(resources),
      scaler_(scaler, resources.device, *resources.groups.all, layout.precision == DType::kFp16),
      schedules_(layout, plan_, resources.world.rank()),
      storage_(plan::list_allocations(layout, plan), resources.device, resources.nvme_paths,
               resources.io, resources.world.threads()),
      executor_(layout, plan, storage_, resources.device, resources.groups, resources.watchdog),
      shards_(layout, plan_, storage_, executor_, resources.world) {
  check(plan.mesh.ranks() == resources.world.size(), "the plan is for ", plan.mesh.ranks(),
        " ranks");
  check(plan.overlap != Overlap::kBackward || (optimizer.clip_norm == 0 && !scaler_.enabled()),
        "clipping and loss scaling need every gradient before any update");
}

void ParameterStore::Step::decide(bool apply) const {
  if (is_decided()) return;
  decision->apply = apply;
  decision->decided.finish();
}

void ParameterStore::begin_step(StepSettings settings) {
  const auto decision = std::make_shared<StepDecision>();
  if (settings.ranges) {
    decision->ranges = std::move(*settings.ranges);
  } else {
    for (const plan::UnitLayout& unit : layout_.units) {
      decision->ranges.push_back({{0,
                                   plan_.mesh.shards * unit.shard_elements(plan_.mesh.shards),
                                   unit.decayed,
                                   {optimizer_, updates_ + 1, settings.lr}}});
    }
  }
  step_ = {std::move(settings), decision, executor_.collective_bytes()};
}

void ParameterStore::submit(const plan::Schedule& schedule, std::unique_ptr<Compute> compute) {
  compute_ = std::move(compute);
  executor_.run(schedule,
                {compute_.get(), step_ ? step_->decision : nullptr, [this] { decide_by_loss(); }});
  compute_.reset();
}

// Under backward overlap the first update follows the last micro-batch's loss. So that is the one
// thing that it can wait for, and it stands in for the gradients that are yet to come.
void ParameterStore::decide_by_loss() const {
  if (step_.value().is_decided()) return;
  std::vector<double> totals = step_->settings.totals();
  resources_.world.all_reduce(totals, Reduction::kSum);
  step_->decide(all_finite(totals) && step_->settings.apply);
}

StepResult ParameterStore::finish_step() {
  const Step step = std::exchange(step_, std::nullopt).value();
  // If this throws, the lanes must not be left waiting.
  const auto call_off = c10::make_scope_exit([&] { step.decide(false); });
  executor_.run(schedules_.finish, {.decision = step.decision});
  StepResult result = agree_on(step);
  result.collective_bytes = executor_.collective_bytes() - step.bytes_before;

  result.applied = step.settings.apply && !result.non_finite_unit && all_finite(result.totals);
  result.partly_applied = step.decision->apply && !result.applied;
  if (plan_.overlap != Overlap::kBackward) {
    step.decision->gradient_scale =
        optim::clip_scale(result.grad_norm, optimizer_.clip_norm) / scaler_.scale();
    step.decide(result.applied);
  }
  if (result.applied) ++updates_;
  if (step.settings.apply) result.scale = scaler_.update(result.non_finite_unit.has_value());
  if (plan_.overlap == Overlap::kNone) executor_.run(schedules_.drain, {});
  std::ranges::transform(result.stalls, timeline().take_stalls(), result.stalls.begin(),
                         std::plus<>());
  return result;
}

// Every rank reduces the same statistics: each unit's squared norm, which doubles as its overflow
// flag, and then the totals.
StepResult ParameterStore::agree_on(const Step& step) {
  const int64_t units = std::ssize(layout_.units);
  const auto* own =
      storage_[plan::squared_norm_place(Tier::kHost, 0).slice(0, units)].memory().as<double>();
  std::vector<double> statistics(units);
  // The other replicas have the same gradient.
  if (plan_.mesh.replica_of(resources_.world.rank()) == 0) statistics.assign(own, own + units);
  std::ranges::copy(step.settings.totals(), std::back_inserter(statistics));

  StepResult result;
  const double began = seconds_now();
  scaler_.reduce(statistics);
  result.stalls.at(static_cast<size_t>(Stall::kRanks)) = seconds_now() - began;

  double sum = 0;
  for (int unit = 0; unit < units; ++unit) {
    sum += statistics[unit];
    if (!std::isfinite(statistics[unit])) result.non_finite_unit = unit;
  }
  result.grad_norm = static_cast<float>(std::sqrt(sum) / scaler_.scale());
  result.totals.assign(statistics.begin() + units, statistics.end());
  return result;
}

at::Tensor ParameterStore::acquire(int unit) {
  drain();
  const Extent shard = storage_[plan::shard_place(layout_, plan_, plan::Space::kWeights, unit)];
  if (plan_.computes_in_place(unit))
    return kernels::tensor_over(shard.memory(), {shard.elements()}, device());
  const at::ScalarType type = kernels::scalar_type(layout_.units[unit].format.stored_type());
  at::Tensor whole =
      at::empty({plan_.mesh.shards * shard.elements()}, at::TensorOptions(type).device(device()));
  executor_.compute().synchronize();  // whatever last had that memory
  executor_.gather(kernels::buffer_of(whole), shard).wait();
  return whole;
}

void ParameterStore::write_back(int unit, const at::Tensor& whole) {
  check(layout_.units[unit].frozen(), "a trained unit's weights follow its master");
  executor_.compute().synchronize();
  if (plan_.computes_in_place(unit)) return;
  const Extent shard = storage_[plan::shard_place(layout_, plan_, plan::Space::kWeights, unit)];
  const Buffer own = kernels::buffer_of(whole).slice(
      resources_.groups.shards->rank() * shard.elements(), shard.elements());
  executor_.transfer_lanes().copy(shard, {Tier::kDevice, own}).wait();
}

at::Tensor ParameterStore::all_to_all(const at::Tensor& from) {
  at::Tensor to = from.new_empty(from.sizes());
  executor_.all_to_all(kernels::buffer_of(to), kernels::buffer_of(from));
  return to;
}

}  // namespace sluice::engine
