#include "src/train/worker.h"

#include <functional>
#include <optional>

#include "sluice/core/log.h"
#include "src/model/model.h"
#include "src/train/flops.h"
#include "src/train/resume.h"
#include "src/train/runtime.h"

namespace sluice {

Worker::Worker(Preparation& prepared)
    : ready(prepared),
      watchdog_(ready.world, std::chrono::duration<double>(ready.config.train.timeout)) {
  World& world = ready.world;
  Device& device = *ready.device;
  note("connecting to the other ranks");
  group_ = world.connect(device);
  watchdog_.watch(device, *group_);

  note("taking the plan's memory");
  world.together([&] {
    prepare_libtorch(device, world.threads());
    peak_flops = world.size() * sluice::peak_flops(device, ready.layout().precision);
    reset_peak_tensor_bytes(device);
    const Config& config = ready.config;
    const IoFeatures io{.request_bytes = config.memory.nvme_block_size,
                        .queue_depth = config.memory.nvme_queue_depth};
    // Each node has disks and limits of its own, so its first rank may have something to warn of.
    const bool speaks_for_node = world.rank() > 0 && world.local_rank() == 0;
    if (speaks_for_node) log::set_level(log::Level::kWarning);
    engine_ = std::make_unique<Engine>(
        *ready.model, ready.plan, config.optimizer, config.scaler,
        Engine::Resources{world, device, *group_, config.memory.nvme_paths, &watchdog_, io});
    if (speaks_for_node) log::set_level(log::Level::kError);
  });
}

void Worker::load(const std::shared_ptr<const Checkpoint>& checkpoint, Parts parts) {
  const ShadowWeights reference = ready.layout().shadow;
  std::optional<WeightDigest> digest;
  const auto of_base = [&] { return ready.base_digest || digest ? nullptr : &digest.emplace(); };
  ready.world.together([&] {
    const bool is_saved = reference == ShadowWeights::kMixed && checkpoint &&
                          RunRecord::of(*checkpoint).has_reference;
    const bool is_initial = reference != ShadowWeights::kNone && !is_saved;
    if (!checkpoint || is_initial)
      load_part(ready.state_at(nullptr), StatePart::kMaster, of_base());
    if (is_initial) engine_->shards().reset_reference();
    if (!checkpoint) return;

    const InitialState state = ready.state_at(checkpoint);
    load_part(state, StatePart::kMaster, ready.adapter ? of_base() : nullptr);
    if (parts == Parts::kAll) {
      load_part(state, StatePart::kFirstMoment);
      load_part(state, StatePart::kSecondMoment);
    }
    if (is_saved) load_part(state, StatePart::kShadow);
  });
  if (digest) ready.identify_base(digest->value());
  if (!checkpoint || !ready.adapter) return;
  on_first_rank([&] {
    require_base_of(checkpoint->folder(), *ready.weights, [&] { return *ready.base_digest; });
  });
}

void Worker::identify_base() {
  ready.identify_base(std::nullopt, [this] { note("reading model.path"); });
}

void Worker::load_part(const InitialState& state, StatePart part, WeightDigest* digest) {
  const TensorMap base = TensorMap::of_base(ready.layout());
  engine_->shards().load(part, [&](int unit, int64_t first, Buffer to) {
    note("loading the model");
    state.read(unit, part, first, to);
    if (digest != nullptr)
      base.for_each_in(unit, first, to, std::bind_front(&WeightDigest::add, digest));
  });
}

}  // namespace sluice
