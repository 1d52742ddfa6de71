#include "sluice/library/sharded_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "sluice/core/log.h"
#include "src/api/blueprint.h"
#include "src/api/progress_store.h"
#include "src/api/user_objective.h"
#include "src/engine/state_out.h"
#include "src/kernels/tensor.h"
#include "src/plan/memory_table.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"

namespace sluice {
namespace {

RankBatch one_token_each(int64_t rows) {
  return {std::vector<Row>(rows, {.tokens = {0}, .targets = {0}, .segment_lengths = {1}})};
}

int64_t count_rows(const at::Tensor& rows, const char* what) {
  if (rows.defined() && rows.dim() > 0) return rows.size(0);
  throw InputError("the ", what, " have no dimensions; expected rows, which may be zero rows");
}

}  // namespace

struct ShardedModel::State {
  // Runs `work` on the engine with these inputs. If it throws, a schedule is left half done.
  template <class Work>
  void run(const at::Tensor& inputs, Work work) {
    // The engine's streams do not wait for the one on which the program made its tensors.
    if (const at::Device device = torch_device(*model->device); device.is_cuda()) {
      c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
    }
    model->rank_inputs = inputs;
    Engine& running = engine();
    intact = false;
    work(running);
    intact = true;
    model->rank_inputs.reset();
  }

  Engine& engine() const {
    if (!intact) throw Error("this model has failed in a step. Build it again, and resume");
    return *owned_engine;
  }

  // For what changes the weights.
  Engine& changeable_engine() const {
    if (scopes > 0) throw InputError("the weights cannot change within with_weights_gathered()");
    return engine();
  }

  void write_back(const ModuleBlock::ParameterRef& home, Buffer whole) const {
    const NamedTensor& tensor = engine().layout().at(home.id).tensors[0];
    engine().shards().edit(home.id.unit, [&](int /*unit*/, int64_t first, Buffer piece) {
      tensor.visit_part_in(first, piece, [&](int64_t start, Buffer part) {
        convert(part, whole.slice(start, part.elements));
      });
    });
  }

  std::unique_ptr<ModelSpec> model;
  std::vector<int64_t> no_outputs;  // their shape, for no rows
  std::string plan;
  std::unique_ptr<Engine> owned_engine;
  // Ends before the engine: after an exception, a gather into its memory may still be under way.
  std::shared_ptr<Communicator> group;
  std::optional<ProgressStore> store;
  bool has_room_to_gather = false;
  int scopes = 0;  // of with_weights_gathered()
  int64_t steps = 0;
  bool intact = true;
};

ShardedModel::ShardedModel(ModelBuilder&& builder) : state_(std::make_unique<State>()) {
  if (!builder.blueprint_ || builder.blueprint_->network.layout.trained_units().empty()) {
    throw InputError("the builder has no parameter that requires a gradient. Add stages first");
  }
  ModelSpec& model = *(state_->model = std::move(builder.blueprint_));
  World& world = model.world;
  const TrainingOptions& options = model.options;
  ModelLayout& layout = model.network.layout;
  layout.blocks.push_back(UserObjective::describe(model.example));
  state_->no_outputs = std::exchange(model.example, {}).slice(0, 0, 0).sizes().vec();
  const Overlap overlap = options.optimizer.overlap_for(layout.precision == DType::kFp16);

  release_cached_memory(*model.device);  // the trials', which would not count as free
  const Machine machine = probe_machine(world, *model.device, options.memory);
  state_->group = world.connect(*model.device);
  world.together([&] {
    const Plan plan = make_plan(
        layout, machine,
        {options.rows * world.size(), options.micro_batch, options.sweep, overlap, options.memory});
    state_->plan = memory_table(layout, plan, machine.budgets);
    state_->has_room_to_gather = has_room_to_gather(layout, machine, plan);
    const IoFeatures io{.request_bytes = options.memory.nvme_block_size,
                        .queue_depth = options.memory.nvme_queue_depth};
    state_->owned_engine = std::make_unique<Engine>(
        model.network, plan, options.optimizer, options.scaler,
        Engine::Resources{world, *model.device, *state_->group, options.memory.nvme_paths,
                          /*watchdog=*/nullptr, io});
    state_->engine().shards().load(StatePart::kMaster, [&](int unit, int64_t first, Buffer to) {
      const std::vector<float>& shard = model.shards[unit];
      std::copy_n(&shard[first % std::ssize(shard)], to.elements, to.as<float>());
    });
  });
  model.shards.clear();
  state_->store.emplace(Checksum::to_hex(model.constants.value()), options.keep_checkpoints);
}

ShardedModel::ShardedModel(ShardedModel&& other) noexcept = default;
ShardedModel::~ShardedModel() = default;

StepReport ShardedModel::step(const at::Tensor& inputs, const at::Tensor& targets, const Loss& loss,
                              std::optional<double> lr) {
  World& world = state_->changeable_engine().world();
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

  StepResult result;
  state_->run(inputs, [&](Engine& engine) {
    UserObjective objective(loss, targets, std::llround(all_rows), engine.scaler().scale());
    const RandomKey random = RandomKey(options.seed).with(state_->steps).with(world.rank());
    result = engine.step(one_token_each(rows), objective, {rate, random, /*apply=*/all_rows > 0});
    if (result.partly_applied) {
      throw Error("the gradient of ", engine.layout().units[*result.non_finite_unit].name,
                  " is not finite, and under backward overlap that is known too late to skip the ",
                  "step. Resume with a lower lr, or set optimizer.overlap to forward");
    }
  });
  ++state_->steps;
  return {result.totals[0], result.grad_norm, result.applied};
}

at::Tensor ShardedModel::predict(const at::Tensor& inputs) {
  World& world = state_->engine().world();
  int64_t rows = 0;
  const bool alone = state_->engine().is_gathered();
  const auto count = [&] { rows = count_rows(inputs, "inputs"); };
  alone ? count() : world.together(count);
  const auto most = alone ? rows : narrow<int64_t>(std::ranges::max(world.all_gather(rows)));

  UserObjective objective;
  const int64_t at_once = state_->model->options.rows;
  for (int64_t first = 0; first < most; first += at_once) {
    const at::Tensor part = inputs.slice(0, first, first + at_once);
    state_->run(part,
                [&](Engine& engine) { engine.evaluate(one_token_each(part.size(0)), objective); });
  }
  return rows > 0 ? at::cat(objective.outputs()) : at::empty(state_->no_outputs, at::kFloat);
}

at::Tensor ShardedModel::parameter(const std::string& name) {
  Engine& engine = state_->engine();
  const auto& homes = state_->model->homes;
  engine.world().require_same(name, "the parameter's name");
  if (!homes.contains(name)) {
    throw InputError("the model has no parameter \"", name, "\"; expected a name such as ",
                     homes.begin()->first);
  }
  const ModuleBlock::ParameterRef& home = homes.at(name);
  at::Tensor whole = at::empty(home.shape, at::kFloat);
  const NamedTensor& tensor = engine.layout().at(home.id).tensors[0];
  gather_master(engine, home.id.unit, [&](std::span<const UnitPiece> pieces) {
    for (const auto& [first, values] : pieces) {
      tensor.visit_part_in(first, values, [&](int64_t start, Buffer part) {
        convert(buffer_of(whole).slice(start, part.elements), part);
      });
    }
  });
  return whole;
}

void ShardedModel::with_parameters(const std::vector<std::string>& names,
                                   const std::function<void(const Parameters&)>& work) {
  Engine& engine = state_->changeable_engine();
  World& world = engine.world();
  const auto& homes = state_->model->homes;
  world.require_same(join(names), "the list of names");

  Parameters parameters;
  std::map<std::pair<int, int>, std::string> owners;  // a tied parameter is one tensor
  std::map<std::string, at::Tensor> frozen;
  for (const std::string& name : names) {
    const at::Tensor whole = parameter(name);
    const ParameterId id = homes.at(name).id;
    const auto [owner, is_new] = owners.try_emplace({id.unit, id.index}, name);
    parameters[name] = is_new ? whole : parameters[owner->second];
    if (!engine.layout().trains(id)) frozen[name] = whole.clone();
  }
  world.together([&] {
    work(parameters);
    for (const auto& [name, values] : parameters) {
      if (values.sizes() != at::IntArrayRef(homes.at(name).shape) || !values.is_contiguous()) {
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
    world.broadcast(buffer_of(parameters[name]));
    state_->write_back(homes.at(name), buffer_of(parameters[name]));
  }
  state_->store->note_change();
}

void ShardedModel::with_weights_gathered(const std::function<void(bool gathered)>& work) {
  Engine& engine = state_->engine();
  ++state_->scopes;
  const auto leave = c10::make_scope_exit([this] { --state_->scopes; });
  if (state_->has_room_to_gather) {
    engine.with_weights_gathered([&] { work(true); });
    return;
  }
  if (engine.world().rank() == 0) {
    log::warning("the weights do not fit the device gathered, so each prediction streams them");
  }
  work(false);
}

void ShardedModel::save(const std::filesystem::path& folder) {
  state_->store->save(state_->engine(), state_->steps, folder);
}

bool ShardedModel::resume(const std::filesystem::path& folder) {
  const std::optional<int64_t> steps = state_->store->load(state_->changeable_engine(), folder);
  if (steps) state_->steps = *steps;
  return steps.has_value();
}

int64_t ShardedModel::steps() const { return state_->steps; }

std::string ShardedModel::plan() const { return state_->plan; }

}  // namespace sluice
