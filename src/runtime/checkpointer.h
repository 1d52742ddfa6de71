#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/writer.h"
#include "src/runtime/runtime.h"

namespace sluice::runtime {

struct ResumePoint {
  std::shared_ptr<const checkpoint::Checkpoint> checkpoint;  // null for a fresh start
  std::vector<std::filesystem::path> damaged;                // those that were passed over for it
};

// The first of `folders` that is whole, with a warning for each before it. It is an InputError if
// there are folders and none is whole, or if one cannot be read to tell. Have the first rank list
// them, since another node's view of a shared folder may lag behind. Collective.
ResumePoint first_whole(World& world, std::span<const std::filesystem::path> folders);

// Saves and restores a runtime's trained units, its count of updates and its loss scale. What else
// a run is made of, its front end adds. Collective.
class Checkpointer {
 public:
  // What a front end adds to a save. All of it counts on the first rank alone.
  struct Extras {
    Json record;  // its keys of the manifest's "run"
    std::function<void(const std::filesystem::path& folder)> add_files;  // may be null
    // These two run on another thread, and may be null. The first adds to the record once the
    // shards are on the disk. If the second throws, that is only a warning.
    std::function<void(Json& record)> before_publishing;
    std::function<void()> after_publishing;
  };
  enum class Staging : uint8_t {
    kLittle,  // for a caller that will wait for the disk anyway
    kSpare,   // as much of the state as the plan has left room for
  };

  explicit Checkpointer(Runtime& runtime);
  ~Checkpointer();  // lets a save that is under way end

  // What Extras::record gave for this checkpoint.
  static Json record_of(const checkpoint::Checkpoint& checkpoint);

  // Begins the output's checkpoint of `step`, unless that is the one last saved or restored. Steps
  // may follow at once: the state is written in the background, and published when every rank has
  // written its part. A failure leaves the other checkpoints as they were, and so does the refusal
  // of an output that is ahead. No other save may be under way.
  void begin_save(const std::filesystem::path& output, int64_t step, Extras extras,
                  Staging staging);
  bool is_saving() const { return pending_.has_value(); }  // until finish_save()
  // Whether finish_save() would return or throw at once.
  bool has_written() const;
  // Waits for the save that is under way, if any, and throws its failure.
  void finish_save();
  // Only waits, and is not collective.
  void await_save() const;

  // A checkpoint that does not fit is an InputError, before anything has changed.
  void restore(const ResumePoint& point);
  // Renames those of the output's checkpoints that restore() passed over, as a save does too. A
  // program may resume from a folder that it does not write to, so nothing is renamed before.
  void set_aside_damaged(const std::filesystem::path& output);
  // The weights have changed with no step, so no checkpoint so far is of this state.
  void note_change() { latest_.clear(); }

 private:
  struct Save {
    checkpoint::CheckpointDirectory directory;
    int64_t step;
    std::future<void> written;
  };

  bool is_saved(const checkpoint::CheckpointDirectory& directory, int64_t step) const;
  int64_t staging_bytes(Staging staging) const;
  void take_snapshot(const std::shared_ptr<checkpoint::RankFile>& file) const;
  // On the save's own thread.
  void write(const checkpoint::CheckpointDirectory& directory, int64_t step,
             std::shared_ptr<checkpoint::RankFile> file, Extras extras) const;

  Runtime& runtime_;
  std::unique_ptr<Device> host_;
  std::shared_ptr<Communicator> writers_;  // the ranks' saving threads
  std::optional<Save> pending_;
  std::filesystem::path latest_;
  std::vector<std::filesystem::path> damaged_;
};

}  // namespace sluice::runtime
