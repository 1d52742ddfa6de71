#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/directory.h"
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
  // Both run on the first rank.
  struct Extras {
    // The front end's keys of the manifest's "run", once the shards are on the disk.
    std::function<Json()> record;
    std::function<void(const std::filesystem::path& folder)> add_files;  // may be null
  };

  explicit Checkpointer(Runtime& runtime) : runtime_(runtime) {}

  // What Extras::record gave for this checkpoint.
  static Json record_of(const checkpoint::Checkpoint& checkpoint);

  // Publishes the output's checkpoint of `step`, unless that is the one last saved or restored. A
  // failure leaves the others as they were, and so does the refusal of an output that is ahead.
  void save(const std::filesystem::path& output, int64_t step, const Extras& extras);
  void prune(const std::filesystem::path& output, const checkpoint::CheckpointConfig& config) const;

  // A checkpoint that does not fit is an InputError, before anything has changed.
  void restore(const ResumePoint& point);
  // Renames those of the output's checkpoints that restore() passed over, as save() does too. A
  // program may resume from a folder that it does not write to, so nothing is renamed before.
  void set_aside_damaged(const std::filesystem::path& output);
  // The weights have changed with no step, so no checkpoint so far is of this state.
  void note_change() { latest_.clear(); }

 private:
  void write(const checkpoint::CheckpointDirectory& directory, int64_t step,
             const Extras& extras) const;

  Runtime& runtime_;
  std::filesystem::path latest_;
  std::vector<std::filesystem::path> damaged_;
};

}  // namespace sluice::runtime
