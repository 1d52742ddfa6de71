#include "sluice/library/sharded_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "sluice/core/log.h"
#include "src/api/model_spec.h"
#include "src/plan/memory.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/runtime/checkpointer.h"
#include "src/runtime/first_rank.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& folder) { return fs::weakly_canonical(fs::absolute(folder)); }

int64_t count_rows(const at::Tensor& rows, const char* what) {
  if (rows.defined() && rows.dim() > 0) return rows.size(0);
  throw InputError("the ", what, " have no dimensions; expected rows, which may be zero rows");
}

}  // namespace

struct ShardedModel::State {
  // Runs `work` on the driver. If it throws, a schedule is left half done.
  template <class Work>
  void run(Work work) {
    // The engine's streams do not wait for the one on which the program made its tensors.
    if (const at::Device device = kernels::torch_device(*model->device); device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
    }
    engine::ScheduleDriver& driver = runtime().driver();
    intact = false;
    work(driver);
    intact = true;
  }

  runtime::Runtime& runtime() const {
    if (!intact) throw Error("this model has failed in a step. Build it again, and resume");
    return *owned_runtime;
  }

  // For what changes the weights.
  runtime::Runtime& changeable_runtime() const {
    if (scopes > 0) throw InputError("the weights cannot change within with_weights_gathered()");
    return runtime();
  }

  // What no checkpoint holds, and each must agree with.
  std::string constants() const { return checkpoint::Checksum::to_hex(model->constants.value()); }

  void write_back(const api::ParameterRef& ref, Buffer whole) const {
    const plan::NamedTensor& tensor = runtime().layout().at(ref.id).tensors[0];
    runtime().store().shards().edit(ref.id.unit, [&](int /*unit*/, int64_t first, Buffer piece) {
      tensor.visit_part_in(first, piece, [&](int64_t start, Buffer part) {
        convert(part, whole.slice(start, part.elements));
      });
    });
  }

  std::unique_ptr<ModelSpec> model;
  std::vector<int64_t> no_outputs;  // their shape, for no rows
  std::string plan;
  std::unique_ptr<runtime::Runtime> owned_runtime;
  std::optional<runtime::Checkpointer> checkpointer;
  bool has_room_to_gather = false;
  int scopes = 0;  // of with_weights_gathered()
  int64_t steps = 0;
  bool intact = true;
};

ShardedModel::ShardedModel(ModelBuilder&& builder) : state_(std::make_unique<State>()) {
  if (!builder.spec_ || builder.spec_->layout.trained_units().empty()) {
    throw InputError("the builder has no parameter that requires a gradient. Add stages first");
  }
  ModelSpec& model = *(state_->model = std::move(builder.spec_));
  World& world = model.world;
  const TrainingOptions& options = model.options;
  plan::ModelLayout& layout = model.layout;
  layout.blocks.push_back(api::describe_loss(model.example));
  state_->no_outputs = std::exchange(model.example, {}).slice(0, 0, 0).sizes().vec();
  const Overlap overlap = options.optimizer.overlap_for(layout.precision == DType::kFp16);

  kernels::release_cached_memory(*model.device);  // the trials', which would not count as free
  const plan::Machine machine = plan::probe_machine(world, *model.device, options.memory);
  plan::Plan plan;
  world.together([&] {
    plan = plan::make_plan(layout, machine,
                           {.global_batch = options.rows * world.size(),
                            .micro_batch = options.micro_batch,
                            .sweep = options.sweep,
                            .overlap = overlap,
                            .memory = options.memory,
                            .shard_ranks = world.size()});  // as the builder has cut the shards
  });
  state_->plan = plan::memory_table(layout, plan, machine.budgets);
  state_->has_room_to_gather = plan::has_room_to_gather(layout, machine, plan);
  state_->owned_runtime = std::make_unique<runtime::Runtime>(
      world, *model.device, layout, plan,
      runtime::Runtime::Settings{options.optimizer, options.scaler, options.memory});
  state_->checkpointer.emplace(state_->runtime());
  world.together([&] {
    state_->runtime().store().shards().load(
        optim::StatePart::kMaster, [&](int unit, int64_t first, Buffer to) {
          const std::vector<float>& shard = model.shards[unit];
          std::copy_n(&shard[first % std::ssize(shard)], to.elements, to.as<float>());
        });
  });
  model.shards.clear();
}

ShardedModel::ShardedModel(ShardedModel&& other) noexcept = default;
ShardedModel::~ShardedModel() = default;

StepReport ShardedModel::step(const at::Tensor& inputs, const at::Tensor& targets, const Loss& loss,
                              std::optional<double> lr) {
  runtime::Runtime& runtime = state_->changeable_runtime();
  World& world = runtime.world();
  const TrainingOptions& options = state_->model->options;
  const double rate = lr.value_or(options.optimizer.lr);
  int64_t rows = 0;
  world.together([&] {
    rows = count_rows(inputs, "inputs");
    if (rows > options.rows) {
      throw InputError("a step has ", rows, " rows, but memory is planned for ", options.rows,
                       ". Raise TrainingOptions::rows");
    }
    if (targets.defined() && count_rows(targets, "targets") != rows) {
      throw InputError("there are ", rows, " inputs, but ", targets.size(0), " targets");
    }
    if (!std::isfinite(rate) || rate < 0) throw InputError("lr is ", rate, "; expected 0 or more");
  });
  auto all_rows = static_cast<double>(rows);
  world.all_reduce({&all_rows, 1}, Reduction::kSum);

  engine::StepResult result;
  const RandomKey random = RandomKey(options.seed).with(state_->steps).with(world.rank());
  api::StagePass pass(
      state_->model->stages, inputs, runtime.plan().split.rows_of(1),
      {{loss, targets, std::llround(all_rows), runtime.store().scaler().scale(), random}});
  state_->run([&](engine::ScheduleDriver& driver) {
    result = driver.step(pass, runtime.plan().split.sweeps,
                         {rate, [&] { return std::vector{pass.loss()}; }, /*apply=*/all_rows > 0});
    if (result.partly_applied) {
      throw Error("the gradient of ", runtime.layout().units[*result.non_finite_unit].name,
                  " is not finite, and under backward overlap that is known too late to skip the ",
                  "step. Resume with a lower lr, or set optimizer.overlap to forward");
    }
  });
  ++state_->steps;
  return {result.totals[0], result.grad_norm, result.applied};
}

at::Tensor ShardedModel::predict(const at::Tensor& inputs) {
  World& world = state_->runtime().world();
  int64_t rows = 0;
  const bool alone = state_->runtime().driver().is_gathered();
  const auto count = [&] { rows = count_rows(inputs, "inputs"); };
  alone ? count() : world.together(count);
  const auto most = alone ? rows : narrow<int64_t>(std::ranges::max(world.all_gather(rows)));

  std::vector<at::Tensor> outputs;
  const int64_t at_once = state_->model->options.rows;
  const plan::BatchSplit& split = state_->runtime().plan().split;
  for (int64_t first = 0; first < most; first += at_once) {
    api::StagePass pass(state_->model->stages, inputs.slice(0, first, first + at_once),
                        split.rows_of(1));
    state_->run([&](engine::ScheduleDriver& driver) { driver.evaluate(pass, split.sweeps); });
    outputs.insert(outputs.end(), pass.outputs().begin(), pass.outputs().end());
  }
  return rows > 0 ? at::cat(outputs) : at::empty(state_->no_outputs, at::kFloat);
}

at::Tensor ShardedModel::parameter(const std::string& name) {
  runtime::Runtime& runtime = state_->runtime();
  const auto& refs = state_->model->refs;
  runtime.world().require_same(name, "the parameter's name");
  if (!refs.contains(name)) {
    throw InputError("the model has no parameter \"", name, "\"; expected a name such as ",
                     refs.begin()->first);
  }
  const api::ParameterRef& ref = refs.at(name);
  at::Tensor whole = at::empty(ref.shape, at::kFloat);
  const plan::NamedTensor& tensor = runtime.layout().at(ref.id).tensors[0];
  runtime.store().shards().gather_master(
      ref.id.unit, [&](std::span<const engine::Shards::Piece> pieces) {
        for (const auto& [first, values] : pieces) {
          tensor.visit_part_in(first, values, [&](int64_t start, Buffer part) {
            convert(kernels::buffer_of(whole).slice(start, part.elements), part);
          });
        }
      });
  return whole;
}

void ShardedModel::with_parameters(const std::vector<std::string>& names,
                                   const std::function<void(const Parameters&)>& work) {
  runtime::Runtime& runtime = state_->changeable_runtime();
  World& world = runtime.world();
  const auto& refs = state_->model->refs;
  world.require_same(join(names), "the list of names");

  Parameters parameters;
  std::map<std::pair<int, int>, std::string> owners;  // a tied parameter is one tensor
  std::map<std::string, at::Tensor> frozen;
  for (const std::string& name : names) {
    const at::Tensor whole = parameter(name);
    const plan::ParameterId id = refs.at(name).id;
    const auto [owner, is_new] = owners.try_emplace({id.unit, id.index}, name);
    parameters[name] = is_new ? whole : parameters[owner->second];
    if (!runtime.layout().trains(id)) frozen[name] = whole.clone();
  }
  world.together([&] {
    work(parameters);
    for (const auto& [name, values] : parameters) {
      if (values.sizes() != at::IntArrayRef(refs.at(name).shape) || !values.is_contiguous()) {
        throw InputError("the shape or the strides of ", name,
                         " have been changed. Change only its values");
      }
      if (frozen.contains(name) && !values.equal(frozen[name])) {
        throw InputError(name, " is frozen, so no checkpoint would keep a change to it");
      }
    }
  });
  for (const auto& [id, name] : owners) {
    if (frozen.contains(name)) continue;
    world.broadcast(kernels::buffer_of(parameters[name]));
    state_->write_back(refs.at(name), kernels::buffer_of(parameters[name]));
  }
  state_->checkpointer->note_change();
}

void ShardedModel::with_weights_gathered(const std::function<void(bool gathered)>& work) {
  runtime::Runtime& runtime = state_->runtime();
  ++state_->scopes;
  const auto leave = c10::make_scope_exit([this] { --state_->scopes; });
  if (state_->has_room_to_gather) {
    runtime.driver().with_weights_gathered([&] { work(true); });
    return;
  }
  if (runtime.world().rank() == 0) {
    log::warning("the weights do not fit the device gathered, so each prediction streams them");
  }
  work(false);
}

void ShardedModel::save(const std::filesystem::path& folder) {
  state_->runtime();  // refuses a model that has failed
  const auto prune = [output = checkpoint::CheckpointDirectory(resolved(folder)),
                      keep = state_->model->options.keep_checkpoints] {
    output.prune({.keep = keep});
  };
  state_->checkpointer->begin_save(
      resolved(folder), state_->steps,
      {.record = {{"constants", state_->constants()}}, .after_publishing = prune},
      runtime::Checkpointer::Staging::kLittle);
  state_->checkpointer->finish_save();
}

bool ShardedModel::resume(const std::filesystem::path& folder) {
  World& world = state_->changeable_runtime().world();
  const runtime::ResumePoint point = runtime::first_whole(
      world, runtime::on_first_rank(
                 world, [&] { return checkpoint::find_checkpoints(resolved(folder)); }));
  if (!point.checkpoint) return false;
  world.together([&] {
    if (runtime::Checkpointer::record_of(*point.checkpoint)["constants"] == state_->constants())
      return;
    throw InputError(
        str(point.checkpoint->folder()),
        ": it is of a model with other frozen parameters or buffers, which checkpoints do ",
        "not hold. Build the model from the same files or seed");
  });
  state_->checkpointer->restore(point);
  state_->steps = point.checkpoint->manifest().step;
  return true;
}

int64_t ShardedModel::steps() const { return state_->steps; }

std::string ShardedModel::plan() const { return state_->plan; }

}  // namespace sluice
