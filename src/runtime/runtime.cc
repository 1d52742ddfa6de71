#include "src/runtime/runtime.h"

#include <set>
#include <utility>

#include <ATen/ops/empty.h>

namespace sluice::runtime {

Runtime::Runtime(World& world, Device& device, const plan::ModelLayout& layout,
                 const plan::Plan& plan, const Settings& settings)
    : world_(world), device_(device), is_command_(settings.is_command), own_rendezvous_(world) {
  if (settings.timeout) {
    watchdog_ = std::make_unique<Watchdog>(world, std::chrono::duration<double>(*settings.timeout));
  }
  note("connecting to the other ranks");
  const engine::Groups& groups = groups_.emplace(world, device, plan.mesh);
  for (const auto& group : std::set{groups.all, groups.shards, groups.replicas, groups.same_experts,
                                    groups.other_experts}) {
    if (watchdog_ && group) watchdog_->watch(device, *group);
  }

  note("taking the plan's memory");
  world.together([&] {
    const MemoryConfig& memory = settings.memory;
    const IoFeatures io{.request_bytes = memory.nvme_block_size,
                        .queue_depth = memory.nvme_queue_depth};
    store_ = std::make_unique<engine::ParameterStore>(
        layout, plan, settings.optimizer, settings.scaler,
        engine::ParameterStore::Resources{world, device, groups, memory.nvme_paths, watchdog_.get(),
                                          io});
  });
  driver_ = std::make_unique<engine::ScheduleDriver>(*store_);
  if (!layout.has_hooks) return;
  hooks_ = std::make_unique<engine::HookDriver>(
      *store_, settings.rendezvous != nullptr ? *settings.rendezvous : own_rendezvous_);
}

std::vector<at::Tensor> Runtime::gather(int unit) {
  const std::vector<plan::Parameter>& parameters = layout().units.at(unit).parameters;
  std::vector<at::Tensor> wholes;
  wholes.reserve(parameters.size());
  for (const plan::Parameter& it : parameters) wholes.push_back(at::empty(it.shape, at::kFloat));
  store_->shards().gather_master(unit, [&](std::span<const engine::Shards::Piece> pieces) {
    note("gathering the weights");
    for (size_t i = 0; i < parameters.size(); ++i) {
      const plan::NamedTensor place{.shape = parameters[i].shape, .offset = parameters[i].offset};
      for (const auto& [first, values] : pieces) {
        place.visit_part_in(first, values, [&](int64_t start, Buffer part) {
          convert(kernels::buffer_of(wholes[i]).slice(start, part.elements), part);
        });
      }
    }
  });
  return wholes;
}

void Runtime::load(const checkpoint::InitialState& state, optim::StatePart part,
                   engine::Shards::Units units, checkpoint::WeightDigest* digest) {
  const checkpoint::TensorMap base = checkpoint::TensorMap::of_base(layout());
  const bool is_master = part == optim::StatePart::kMaster;
  const bool has_frozen = is_master && units == engine::Shards::Units::kAll;
  int64_t bytes = 0;
  for (const plan::UnitLayout& unit : layout().units) {
    if (unit.frozen() && !has_frozen) continue;
    bytes += unit.format.stored_elements(unit.elements) * size_of(unit.format.stored_type());
  }
  const auto shown =
      progress(is_master ? "Loading the weights" : "Loading the training state", bytes);
  const auto source = [&](int unit, int64_t first, Buffer to) {
    note("loading the model");
    state.read(unit, part, first, to);
    if (shown)
      shown->advance(plan().mesh.shards * to.elements *
                     size_of(layout().units[unit].format.stored_type()));
    if (digest != nullptr && plan().mesh.replica_of(world_.rank()) == 0)
      base.for_each_in(unit, first, to, std::bind_front(&checkpoint::WeightDigest::add, digest));
  };
  store_->shards().load(part, source, units);
}

std::unique_ptr<log::Progress> Runtime::progress(std::string what, int64_t total_bytes) const {
  return is_command_ ? std::make_unique<log::Progress>(std::move(what), total_bytes) : nullptr;
}

void Runtime::note(std::string what) {
  if (watchdog_) watchdog_->note(step_, std::move(what));
}

void Runtime::note(int64_t step, std::string what) {
  step_ = step;
  note(std::move(what));
}

void Runtime::set_last_action(std::function<void(const std::string& message)> action) {
  if (watchdog_) watchdog_->set_last_action(std::move(action));
}

}  // namespace sluice::runtime
