#include "src/engine/engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <c10/util/ScopeExit.h>

#include "src/engine/activations.h"
#include "src/engine/gathered.h"
#include "src/kernels/tensor.h"
#include "src/model/team.h"
#include "src/optim/gradient.h"

namespace sluice {
namespace {

bool all_finite(const std::vector<double>& values) {
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

}  // namespace

Engine::Engine(Network& model, const Plan& plan, const OptimizerConfig& optimizer,
               const ScalerConfig& scaler, const Resources& resources)
    : model_(model),
      plan_(plan),
      optimizer_(optimizer),
      resources_(resources),
      scaler_(scaler, resources.device, resources.group, model.layout.precision == DType::kFp16),
      schedules_(model.layout, plan, resources.group.rank()),
      storage_(list_allocations(model.layout, plan), resources.device, resources.nvme_paths,
               resources.io, resources.world.threads()),
      executor_(model.layout, plan, storage_, resources.device, resources.group,
                resources.watchdog),
      shards_(model.layout, plan_, storage_, executor_, resources.world) {
  check(plan.ranks == resources.group.size(), "the plan is for ", plan.ranks, " ranks");
  check(plan.overlap != Overlap::kBackward || (optimizer.clip_norm == 0 && !scaler_.enabled()),
        "clipping and loss scaling need every gradient before any update");
  if (const int size = model.layout.sequence_parallel; size > 1) {
    team_ =
        std::make_unique<Team>(resources.group.rank() % size, size, [this](const at::Tensor& from) {
          at::Tensor to = from.new_empty(from.sizes());
          executor_.all_to_all(buffer_of(to), buffer_of(from));
          return to;
        });
  }
}

Engine::~Engine() = default;

StepResult Engine::step(const RankBatch& batch, Objective& objective,
                        const StepSettings& settings) {
  check(!is_gathered(), "a step would leave the gathered weights stale");
  const ComputeScope scope(resources_.device, executor_.compute());
  const auto verdict = std::make_shared<StepDecision>();
  verdict->adam = {optimizer_, updates_ + 1, settings.lr};
  const auto decide = [&](bool apply) {
    if (verdict->decided.event().done()) return;
    verdict->apply = apply;
    verdict->decided.finish();
  };
  // If the step throws, the lanes must not be left waiting.
  const auto call_off = c10::make_scope_exit([&] { decide(false); });
  // Under backward overlap the first update follows the last micro-batch's loss. So that is the one
  // thing that it can wait for, and it stands in for the gradients that are yet to come.
  const auto decide_by_loss = [&] {
    if (!verdict->decided.event().done())
      decide(all_finite(totals_of(objective)) && settings.apply);
  };

  const int64_t received = executor_.collective_bytes();
  run_sweeps(split(batch, settings.dropout), objective, Pass::kTraining,
             {.verdict = verdict, .before_update = decide_by_loss});
  executor_.run(schedules_.finish, {.verdict = verdict});
  StepResult result = agree_on_step(objective);
  result.collective_bytes = executor_.collective_bytes() - received;

  result.applied = settings.apply && !result.non_finite_unit && all_finite(result.totals);
  result.partly_applied = verdict->apply && !result.applied;
  if (plan_.overlap != Overlap::kBackward) {
    verdict->adam.gradient_scale =
        clip_scale(result.grad_norm, optimizer_.clip_norm) / scaler_.scale();
    decide(result.applied);
  }
  if (result.applied) ++updates_;
  if (settings.apply) result.scale = scaler_.update(result.non_finite_unit.has_value());
  if (plan_.overlap == Overlap::kNone) executor_.run(schedules_.drain, {});
  std::ranges::transform(result.stalls, timeline().take_stalls(), result.stalls.begin(),
                         std::plus<>());
  return result;
}

void Engine::evaluate(const RankBatch& batch, Objective& objective) {
  const ComputeScope scope(resources_.device, executor_.compute());
  const std::vector<MicroBatch> batches = split(batch, std::nullopt);
  if (is_gathered()) {
    for (const MicroBatch& each : batches) gathered_->evaluate(each, objective);
  } else {
    run_sweeps(batches, objective, Pass::kEvaluation);
    executor_.synchronize();
  }
}

void Engine::evaluate_reference(const RankBatch& batch, Objective& objective) {
  const ComputeScope scope(resources_.device, executor_.compute());
  run_sweeps(split(batch, std::nullopt), objective, Pass::kReference);
  executor_.synchronize();
}

void Engine::extend(std::span<const Continuation> parts, KeyValueCache& cache,
                    Objective& objective) {
  const ComputeScope scope(resources_.device, executor_.compute());
  std::vector<MicroBatch> batch;
  if (!parts.empty()) batch.emplace_back(parts, cache, torch_device(resources_.device));
  if (!is_gathered()) {
    run_sweep(schedules_.evaluation, batch, objective, Pass::kEvaluation);
    executor_.synchronize();
  } else if (!batch.empty()) {
    gathered_->evaluate(batch[0], objective);
  }
}

void Engine::with_weights_gathered(const std::function<void()>& work) {
  std::optional<GatheredWeights> weights;
  if (!is_gathered()) {
    const ComputeScope scope(resources_.device, executor_.compute());
    weights.emplace(model_, plan_, storage_, executor_, torch_device(resources_.device));
  }
  const auto restore = c10::make_scope_exit([this, outer = gathered_] { gathered_ = outer; });
  if (weights) gathered_ = &*weights;
  work();
}

std::vector<double> Engine::totals_of(const Objective& objective) {
  const ComputeScope scope(resources_.device, executor_.compute());
  std::vector<double> totals = objective.totals();
  resources_.world.all_reduce(totals, Reduction::kSum);
  return totals;
}

const ModelLayout& Engine::layout() const { return model_.layout; }

void Engine::drain() { executor_.synchronize(); }

std::vector<MicroBatch> Engine::split(const RankBatch& batch,
                                      std::optional<RandomKey> dropout) const {
  const int64_t rows = std::ssize(batch.rows);
  check(rows <= plan_.split.rows, rows, " rows are more than the plan has room for");
  const MicroBatch::Setting setting{model_.layout.row_length(), model_.layout.sequence_length,
                                    torch_device(resources_.device), dropout, team_.get()};
  std::vector<MicroBatch> batches;
  for (int64_t first = 0; first < rows; first += plan_.split.micro_batch) {
    batches.emplace_back(
        std::span(batch.rows).subspan(first, std::min(plan_.split.micro_batch, rows - first)),
        batch.first_row + first, setting);
  }
  return batches;
}

void Engine::run_sweeps(std::span<const MicroBatch> batches, Objective& objective, Pass pass,
                        const Executor::Inputs& update) {
  const Schedule& forward = pass == Pass::kReference ? schedules_.shadow : schedules_.evaluation;
  WeightScales scales;  // no unit is updated before its last use in the last sweep
  for (int sweep = 0; sweep < plan_.split.sweeps(); ++sweep) {
    const size_t count = std::min<size_t>(plan_.split.sweep, batches.size());
    run_sweep(pass == Pass::kTraining ? schedules_.sweep(sweep) : forward, batches.first(count),
              objective, pass, update, &scales);
    batches = batches.subspan(count);
  }
}

void Engine::run_sweep(const Schedule& schedule, std::span<const MicroBatch> batches,
                       Objective& objective, Pass pass, const Executor::Inputs& update,
                       WeightScales* scales) {
  activations_ =
      std::make_unique<Activations>(model_, plan_, storage_, batches, objective, pass, scales);
  executor_.run(schedule, {activations_.get(), update.verdict, update.before_update});
  activations_.reset();
}

// Every rank reduces the same record: each unit's squares, which double as its overflow flag, and
// then the objective's totals.
StepResult Engine::agree_on_step(const Objective& objective) {
  const int64_t units = std::ssize(model_.layout.units);
  const auto* squares =
      storage_[squared_norm_place(Tier::kHost, 0).slice(0, units)].memory().as<double>();
  std::vector<double> record(squares, squares + units);
  std::ranges::copy(objective.totals(), std::back_inserter(record));

  StepResult result;
  const double began = seconds_now();
  scaler_.reduce(record);
  result.stalls.at(static_cast<size_t>(Stall::kRanks)) = seconds_now() - began;

  double sum = 0;
  for (int unit = 0; unit < units; ++unit) {
    sum += record[unit];
    if (!std::isfinite(record[unit])) result.non_finite_unit = unit;
  }
  result.grad_norm = static_cast<float>(std::sqrt(sum) / scaler_.scale());
  result.totals.assign(record.begin() + units, record.end());
  return result;
}

}  // namespace sluice
