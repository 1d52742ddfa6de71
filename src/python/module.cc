#include "src/python/module.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "dist/transport.h"
#include "sluice/core/log.h"
#include "src/models/transformers_model.h"
#include "src/plan/planner.h"
#include "src/plan/probe/machine.h"
#include "src/runtime/first_rank.h"

namespace sluice::python {

namespace fs = std::filesystem;

Job::Job(std::unique_ptr<Transport> transport)
    : world_(transport ? std::make_unique<World>(std::move(transport)) : std::make_unique<World>()),
      rendezvous_(*world_) {
  world_->speak_as_one();
}

void Job::close() {
  meet("the end of the program");
  for (const std::shared_ptr<Module>& module : std::exchange(modules_, {})) module->close();
  watchdog_.reset();
  world_.reset();
}

void Job::drop_unused_modules() {
  std::vector<double> users(modules_.size());
  std::ranges::transform(modules_, users.begin(), &std::shared_ptr<Module>::use_count);
  world_->all_reduce(users, Reduction::kMax);
  for (size_t i = 0; i < users.size(); ++i) {
    if (users[i] == 1) modules_[i].reset();
  }
  std::erase(modules_, nullptr);
}

std::shared_ptr<Module> Job::shard(const config::Config& config, const Json& blocks) {
  meet("sluice.shard()");
  drop_unused_modules();
  // With no notes it minds only a rank's silence, since a program may do anything between steps.
  if (!watchdog_ && world_->size() > 1) {
    watchdog_.emplace(*world_, std::chrono::duration<double>(config.train.timeout));
  }
  auto module = std::make_shared<Module>(*world_, rendezvous_, config, blocks);
  if (world_->size() > 1) modules_.push_back(module);
  return module;
}

Module::Module(World& world, engine::Rendezvous& rendezvous, config::Config config,
               const Json& blocks)
    : config_(std::move(config)) {
  world.require_same(to_text(config_.to_json(), 1), "the settings");
  world.require_same(to_text(blocks, 1), "the model");
  device_ = world.open_device(config_.train.device);
  const std::optional<config::Precision> asked = config_.train.precision;
  const DType precision = config_.optimizer.precision_for(
      asked ? std::optional(config::dtype_of(*asked)) : std::nullopt, device_->kind());
  layout_ = models::layout_of_blocks(blocks, {precision, config_.optimizer.state});

  kernels::release_cached_memory(*device_);  // it would not count as free
  const plan::Machine machine = plan::probe_machine(world, *device_, config_.memory);
  plan::Plan plan;
  world.together([&] { plan = plan::make_plan(layout_, machine, config_.plan_request()); });
  memory_table_ = plan::memory_table(layout_, plan, machine.budgets);
  runtime_ =
      std::make_unique<runtime::Runtime>(world, *device_, layout_, plan,
                                         runtime::Runtime::Settings{.optimizer = config_.optimizer,
                                                                    .scaler = config_.scaler,
                                                                    .memory = config_.memory,
                                                                    .rendezvous = &rendezvous});
  checkpointer_.emplace(*runtime_);
}

runtime::Runtime& Module::runtime() const {
  if (!runtime_) throw Error("a sharded model is used while the program is ending");
  return *runtime_;
}

void Module::close() {
  checkpointer_.reset();
  runtime_.reset();
}

void Module::load(const std::function<at::Tensor(const std::string& name)>& whole) {
  const auto tensors = checkpoint::TensorMap::of_base(layout_);
  const bool has_frozen = std::ranges::any_of(layout_.units, &plan::UnitLayout::frozen);
  const auto state = checkpoint::InitialState::from_reader(
      has_frozen ? tensors.with(checkpoint::TensorMap::of_trained(layout_)) : tensors,
      models::piecewise(whole));
  checkpoint::WeightDigest digest;
  World& world = runtime().world();
  world.together([&] {
    runtime().load(state, optim::StatePart::kMaster, engine::Shards::Units::kAll,
                   has_frozen ? &digest : nullptr);
  });
  const std::vector<uint64_t> parts = world.all_gather(digest.value());
  if (has_frozen)
    frozen_digest_ = checkpoint::Checksum::to_hex(std::reduce(parts.begin(), parts.end()));
}

engine::StepResult Module::step(std::span<const engine::HookDriver::Group> groups) {
  ++steps_;
  return driver().step(groups, {.totals = [] { return std::vector<double>(); }});
}

void Module::reset_optimizer() {
  driver().meet("the start of a new optimizer");
  engine::ParameterStore& store = runtime().store();
  const auto zeros = [](int /*unit*/, int64_t /*first*/, Buffer to) {
    std::fill_n(to.as<float>(), to.elements, 0.0F);
  };
  runtime().world().together([&] {
    for (const auto part : {optim::StatePart::kFirstMoment, optim::StatePart::kSecondMoment})
      store.shards().load(part, zeros);
  });
  store.set_updates(0);
  driver().missed_updates().clear();
}

std::vector<at::Tensor> Module::gather(int unit) {
  driver().meet("a reading of all weights");
  return runtime().gather(unit);
}

void Module::save(const fs::path& output, const std::function<void(const fs::path&)>& add_files) {
  driver().meet("sluice.save()");
  const auto prune = [directory = checkpoint::CheckpointDirectory(output), this] {
    directory.prune(config_.checkpoint);
  };
  checkpointer_->begin_save(
      output, steps_,
      {.record = {{"precision", name_of(layout_.precision)}, {"frozen_digest", frozen_digest_}},
       .add_files = add_files,
       .after_publishing = prune},
      runtime::Checkpointer::Staging::kLittle);
  checkpointer_->finish_save();
}

std::optional<fs::path> Module::resume(const fs::path& output) {
  driver().meet("sluice.resume()");
  World& world = runtime().world();
  const runtime::ResumePoint point = runtime::first_whole(
      world, runtime::on_first_rank(world, [&] { return checkpoint::find_checkpoints(output); }));
  if (!point.checkpoint) return std::nullopt;
  if (point.checkpoint->manifest().run.value("frozen_digest", "") != frozen_digest_) {
    throw InputError(str(point.checkpoint->folder()),
                     " is of a model with other frozen parameters, ",
                     "which checkpoints do not hold. Build the model from the same files or seed");
  }
  driver().discard_gradients();
  checkpointer_->restore(point);
  steps_ = point.checkpoint->manifest().step;
  return point.checkpoint->folder();
}

}  // namespace sluice::python
