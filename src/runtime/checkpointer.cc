#include "src/runtime/checkpointer.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <utility>

#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"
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
  for (const char* own : {"updates", "missed_updates", "scaler"}) record.erase(own);
  return record;
}

Checkpointer::Checkpointer(Runtime& runtime)
    : runtime_(runtime),
      host_(Device::open(DeviceKind::kCpu)),
      writers_(runtime.world().connect(*host_)) {}

Checkpointer::~Checkpointer() { await_save(); }

bool Checkpointer::is_saved(const checkpoint::CheckpointDirectory& directory, int64_t step) const {
  const std::vector<int64_t> there = directory.steps();
  if (there.empty() || there[0] < step) return false;
  if (there[0] == step && !latest_.empty() &&
      checkpoint::is_same_place(latest_, directory.path(step)))
    return true;
  throw InputError(str(directory.path(there[0])),
                   " is of another run, or of another state of this one. ",
                   "Resume from it, or save to another folder");
}

// The plan's room may have been taken since by others, and is not worth the kernel's killing of the
// job.
int64_t Checkpointer::staging_bytes(Staging staging) const {
  constexpr int kMostChunks = 8;
  const plan::Plan& plan = runtime_.plan();
  const int64_t little =
      std::min(plan.transfer_lanes.host_lanes + 1, kMostChunks) * plan.transfer_lanes.lane_bytes;
  if (staging == Staging::kLittle) return little;
  const int64_t free = available_host_bytes() / runtime_.world().local_size();
  return std::max(little, std::min(plan.spare_host_bytes, free / 4 * 3));
}

void Checkpointer::begin_save(const fs::path& output, int64_t step, Extras extras,
                              Staging staging) {
  check(!is_saving(), "two saves at once");
  World& world = runtime_.world();
  const checkpoint::CheckpointDirectory directory(output);
  world.require_same(directory.path(step), "the checkpoint's path");
  set_aside_damaged(output);
  if (on_first_rank(world, [&] { return is_saved(directory, step); })) return;

  const engine::ParameterStore& store = runtime_.store();
  std::shared_ptr<checkpoint::RankFile> file;
  try {
    on_first_rank(world, [&] {
      directory.start(step);
      if (extras.add_files) extras.add_files(directory.partial(step));
    });
    world.together([&] {
      file = std::make_shared<checkpoint::RankFile>(directory.partial(step), store.layout(),
                                                    store.plan().mesh, world.rank(),
                                                    staging_bytes(staging));
    });
  } catch (const Error&) {
    if (world.rank() == 0) directory.clear_partials();
    throw;
  }
  Json record{{"updates", store.updates()}, {"scaler", runtime_.store().scaler().state()}};
  if (runtime_.hooks() != nullptr) record["missed_updates"] = runtime_.hooks()->missed_updates();
  record.update(extras.record);
  extras.record = std::move(record);
  pending_ = {directory, step,
              std::async(std::launch::async, &Checkpointer::write, this, directory, step, file,
                         std::move(extras))};
  take_snapshot(file);
}

void Checkpointer::take_snapshot(const std::shared_ptr<checkpoint::RankFile>& file) const {
  try {
    for (size_t i = 0; i < file->shards().size(); ++i) {
      const checkpoint::SavedShard& shard = file->shards()[i];
      runtime_.store().shards().snapshot(shard.unit, shard.part,
                                         std::bind_front(&checkpoint::RankFile::put, file, i),
                                         std::bind_front(&checkpoint::RankFile::fail, file));
    }
  } catch (...) {
    file->fail(std::current_exception());
    throw;
  }
}

// Every rank says how it fared even if it has failed, since the others wait for that.
void Checkpointer::write(const checkpoint::CheckpointDirectory& directory, int64_t step,
                         std::shared_ptr<checkpoint::RankFile> file, Extras extras) const {
  std::exception_ptr failure;
  std::vector<uint64_t> checksums(writers_->size());
  try {
    const auto shown = runtime_.progress(
        str("Saving step ", step),
        checkpoint::checkpoint_bytes(runtime_.layout(), runtime_.plan().mesh.shards));
    checksums[writers_->rank()] = file->write([&](int64_t bytes) {
      runtime_.note("saving a checkpoint");
      if (shown) shown->advance(bytes * writers_->size());
    });
  } catch (...) {
    failure = std::current_exception();
  }
  file.reset();
  int64_t failures = failure ? 1 : 0;
  const Buffer all{checksums.data(), std::ssize(checksums), DType::kInt64};
  writers_->all_gather(all, all.slice(writers_->rank(), 1)).wait();
  writers_->all_reduce({&failures, 1, DType::kInt64}, Reduction::kSum).wait();
  if (failure) std::rethrow_exception(failure);
  if (failures > 0 || writers_->rank() > 0) return;

  if (extras.before_publishing) extras.before_publishing(extras.record);
  checkpoint::seal_checkpoint(directory.partial(step), runtime_.layout(), runtime_.plan().mesh,
                              checksums, step, extras.record);
  directory.publish(step);
  try {
    if (extras.after_publishing) extras.after_publishing();
  } catch (const std::exception& error) {
    log::warning(error.what());
  }
}

bool Checkpointer::has_written() const {
  using namespace std::chrono_literals;
  double is_busy = pending_.value().written.wait_for(0s) == std::future_status::ready ? 0 : 1;
  runtime_.world().all_reduce({&is_busy, 1}, Reduction::kMax);
  return is_busy == 0;
}

void Checkpointer::await_save() const {
  if (pending_) pending_->written.wait();
}

void Checkpointer::finish_save() {
  if (!pending_) return;
  Save save = std::exchange(pending_, std::nullopt).value();
  try {
    runtime_.world().together([&] { save.written.get(); });
  } catch (const Error&) {
    // The cause may be a full disk, where the failure's own record needs the room.
    if (runtime_.world().rank() == 0) save.directory.clear_partials();
    throw;
  }
  latest_ = save.directory.path(save.step);
}

void Checkpointer::restore(const ResumePoint& point) {
  const checkpoint::Checkpoint& checkpoint = *point.checkpoint;
  engine::ParameterStore& store = runtime_.store();
  const formats::ModelConfig record(checkpoint.manifest().run,
                                    str(checkpoint.folder() / checkpoint::Manifest::kFileName));
  std::optional<checkpoint::InitialState> state;
  int64_t updates = 0;
  std::map<std::string, int64_t> missed;
  runtime_.world().together([&] {
    updates = record.need("updates", codec::integer(0));
    const Json counts = record.raw("missed_updates");
    for (const auto& [name, count] : counts.items()) {
      missed[name] = record.section("missed_updates").need(name, codec::integer(0, updates));
    }
    state = checkpoint::InitialState::from_checkpoint(
        checkpoint::TensorMap::of_trained(store.layout()), point.checkpoint);
  });
  runtime_.world().together([&] {
    store.scaler().load_state(record.section("scaler").object());
    for (const optim::StatePart part : optim::kStateParts)
      runtime_.load(*state, part, engine::Shards::Units::kTrained);
  });
  store.set_updates(updates);
  if (runtime_.hooks() != nullptr) runtime_.hooks()->missed_updates() = std::move(missed);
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
