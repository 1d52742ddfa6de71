#include "src/runtime/checkpointer.h"

#include <algorithm>
#include <string>

#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "src/checkpoint/writer.h"
#include "src/formats/model_config.h"
#include "src/runtime/first_rank.h"

namespace sluice::runtime {
namespace {

namespace fs = std::filesystem;

// The ranks share the reading. What is wrong with it, if anything, comes back in `damage`.
std::shared_ptr<const checkpoint::Checkpoint> open_verified(World& world, const fs::path& folder,
                                                            std::string& damage) {
  std::shared_ptr<const checkpoint::Checkpoint> checkpoint;
  std::string problem;
  world.together([&] {
    try {
      checkpoint = std::make_shared<const checkpoint::Checkpoint>(folder);
      checkpoint->verify(world.rank(), world.size());
    } catch (const checkpoint::Damage& error) {
      problem = error.what();
    } catch (const checkpoint::NewerFormat&) {
      throw;
    } catch (const InputError& error) {
      throw InputError(error.what(), ". The checkpoint may well be sound, so it is not passed ",
                       "over. Run the command again once it can be read");
    }
  });
  try {
    world.together([&] {
      if (!problem.empty()) throw InputError(problem);
    });
  } catch (const InputError& error) {
    damage = error.what();
    return nullptr;
  }
  return checkpoint;
}

}  // namespace

ResumePoint first_whole(World& world, std::span<const fs::path> folders) {
  if (folders.empty()) return {};
  world.together([&] {
    if (fs::exists(folders[0])) return;
    throw InputError("this rank cannot see ", folders[0], ". All nodes must share that folder");
  });

  ResumePoint point;
  std::string damage;
  for (const fs::path& folder : folders) {
    point.checkpoint = open_verified(world, folder, damage);
    if (point.checkpoint) return point;
    log::warning(folder.string(), " is damaged, and is passed over: ", damage);
    point.damaged.push_back(folder);
  }
  world.together([&] {
    throw InputError("no checkpoint can be read: ", damage, ". Restore the files, or to start ",
                     "afresh name another output");
  });
  return point;
}

Json Checkpointer::record_of(const checkpoint::Checkpoint& checkpoint) {
  Json record = checkpoint.manifest().run;
  for (const char* own : {"updates", "scaler"}) record.erase(own);
  return record;
}

void Checkpointer::save(const fs::path& output, int64_t step, const Extras& extras) {
  const checkpoint::CheckpointDirectory directory(output);
  runtime_.world().require_same(directory.path(step), "the checkpoint's path");
  set_aside_damaged(output);
  const bool is_saved = on_first_rank(runtime_.world(), [&] {
    const std::vector<int64_t> there = directory.steps();
    if (there.empty() || there[0] < step) {
      directory.clear_partials();
      return false;
    }
    if (there[0] == step && !latest_.empty() &&
        checkpoint::is_same_place(latest_, directory.path(step)))
      return true;
    throw InputError(str(directory.path(there[0])),
                     " is of another run, or of another state of this one. ",
                     "Resume from it, or save to another folder");
  });
  if (is_saved) return;
  try {
    write(directory, step, extras);
  } catch (const Error&) {
    // The cause may be a full disk, where the failure's own record needs the room.
    std::error_code ignored;
    if (runtime_.world().rank() == 0) fs::remove_all(directory.partial(step), ignored);
    throw;
  }
  latest_ = directory.path(step);
}

void Checkpointer::write(const checkpoint::CheckpointDirectory& directory, int64_t step,
                         const Extras& extras) const {
  World& world = runtime_.world();
  engine::ParameterStore& store = runtime_.store();
  const fs::path folder = directory.partial(step);
  on_first_rank(world, [&] {
    directory.start(step);
    if (extras.add_files) extras.add_files(folder);
  });
  const auto source = [&](int unit, optim::StatePart part, int64_t first, Buffer to) {
    runtime_.note("saving a checkpoint");
    store.shards().read(unit, part, first, to);
  };
  uint64_t checksum = 0;
  world.together([&] {
    checksum =
        checkpoint::write_rank_file(folder, store.layout(), world.rank(), world.size(), source);
  });
  const std::vector<uint64_t> checksums = world.all_gather(checksum);
  on_first_rank(world, [&] {
    Json record{{"updates", store.updates()}, {"scaler", store.scaler().state()}};
    record.update(extras.record());
    checkpoint::seal_checkpoint(folder, store.layout(), checksums, step, record);
    directory.publish(step);
  });
}

void Checkpointer::prune(const fs::path& output, const checkpoint::CheckpointConfig& config) const {
  on_first_rank(runtime_.world(), [&] { checkpoint::CheckpointDirectory(output).prune(config); });
}

void Checkpointer::restore(const ResumePoint& point) {
  const checkpoint::Checkpoint& checkpoint = *point.checkpoint;
  engine::ParameterStore& store = runtime_.store();
  const formats::ModelConfig record(checkpoint.manifest().run,
                                    str(checkpoint.folder() / checkpoint::Manifest::kFileName));
  std::optional<checkpoint::InitialState> state;
  int64_t updates = 0;
  runtime_.world().together([&] {
    updates = record.need("updates", codec::integer(0));
    state = checkpoint::InitialState::from_checkpoint(
        checkpoint::TensorMap::of_trained(store.layout()), point.checkpoint);
  });
  runtime_.world().together([&] {
    store.scaler().load_state(record.section("scaler").object());
    for (const optim::StatePart part : optim::kStateParts)
      runtime_.load(*state, part, engine::Shards::Units::kTrained);
  });
  store.set_updates(updates);
  latest_ = checkpoint.folder();
  damaged_ = point.damaged;
}

void Checkpointer::set_aside_damaged(const fs::path& output) {
  on_first_rank(runtime_.world(), [&] {
    for (const fs::path& path : checkpoint::CheckpointDirectory(output).paths()) {
      const auto is_this = [&](const fs::path& damaged) {
        return checkpoint::is_same_place(damaged, path);
      };
      if (std::erase_if(damaged_, is_this) > 0) set_aside(path, "damaged");
    }
  });
}

}  // namespace sluice::runtime
