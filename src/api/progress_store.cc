#include "src/api/progress_store.h"

#include <memory>
#include <vector>

#include "sluice/core/file.h"
#include "src/checkpoint/initial_state.h"
#include "src/engine/resume_point.h"
#include "src/engine/state_out.h"
#include "src/formats/model_config.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& folder) { return fs::weakly_canonical(fs::absolute(folder)); }

}  // namespace

void ProgressStore::save(Engine& engine, int64_t steps, const fs::path& folder) {
  World& world = engine.world();
  const CheckpointDirectory directory(resolved(folder));
  world.require_same(directory.path(steps), "the checkpoint's path");
  const std::string done = world.on_first_rank([&]() -> std::string {
    // Only now, because a program may resume from a folder that it does not write to.
    for (const fs::path& path : directory.paths()) {
      if (std::erase(damaged_, path) > 0) set_aside(path, "damaged");
    }
    const std::vector<int64_t> there = directory.steps();
    if (there.empty() || there[0] < steps) {
      directory.clear_partials();
      return "";
    }
    if (there[0] == steps && latest_ == directory.path(steps)) return "saved already";
    throw InputError(str(directory.path(there[0])),
                     " is of another run, or of another state of this one. ",
                     "Resume from it, or save to another folder");
  });
  if (!done.empty()) return;

  const Json run{{"updates", engine.updates()},
                 {"scaler", engine.scaler().state()},
                 {"constants", constants_}};
  write_checkpoint(engine, directory, {steps, [&] { return Json(run); }});
  latest_ = directory.path(steps);
  world.on_first_rank([&] {
    directory.prune({.keep = keep_});
    return "";
  });
}

std::optional<int64_t> ProgressStore::load(Engine& engine, const fs::path& folder) {
  World& world = engine.world();
  const ResumePoint point = first_whole(
      world, list_on_first_rank(world, [&] { return find_checkpoints(resolved(folder)); }));
  const std::shared_ptr<const Checkpoint>& checkpoint = point.checkpoint;
  if (!checkpoint) return std::nullopt;

  std::optional<InitialState> state;
  int64_t updates = 0;
  world.together([&] {
    const ModelConfig run(checkpoint->manifest().run, str(checkpoint->folder()));
    if (run.raw("constants") != constants_) {
      run.refuse("it is of a model with other frozen parameters or buffers, which checkpoints do ",
                 "not hold. Build the model from the same files or seed");
    }
    updates = run.need("updates", codec::integer(0));
    state = InitialState::from_checkpoint(TensorMap::of_trained(engine.layout()), checkpoint);
  });
  world.together([&] {
    engine.scaler().load_state(checkpoint->manifest().run.value("scaler", Json::object()));
    for (const StatePart part : kStateParts) {
      engine.shards().load(
          part, [&](int unit, int64_t first, Buffer to) { state->read(unit, part, first, to); },
          Shards::Units::kTrained);
    }
  });
  engine.set_updates(updates);
  latest_ = checkpoint->folder();
  damaged_ = point.damaged;
  return checkpoint->manifest().step;
}

}  // namespace sluice
