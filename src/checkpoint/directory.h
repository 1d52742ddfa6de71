#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "src/checkpoint/config.h"

namespace sluice::checkpoint {

// The checkpoints of one output folder.
//
// Whole or absent
//
// A folder is called step-N only while it is complete. It is written, and deleted, under the name
// step-N.partial, and a rename on either side is the one moment at which it comes or goes.
class CheckpointDirectory {
 public:
  explicit CheckpointDirectory(const std::filesystem::path& output)
      : folder_(output / "checkpoints") {}

  // Both newest first.
  std::vector<int64_t> steps() const;
  std::vector<std::filesystem::path> paths() const;

  std::filesystem::path path(int64_t step) const;
  std::filesystem::path partial(int64_t step) const;

  void start(int64_t step) const;
  void publish(int64_t step) const;
  // Notes in a checkpoint that is being written that it is only there for having done best.
  static void mark_as_extra(const std::filesystem::path& folder);
  // Such a one takes no other's place among those to keep. It spares the newest, the one that the
  // config resumes from, and the first of the `best` steps that it has. A failure is only a
  // warning, as for the next.
  void prune(const CheckpointConfig& config, const std::vector<int64_t>& best = {}) const;

  // Removes what an interrupted save or prune has left.
  void clear_partials() const;

 private:
  std::filesystem::path folder_;
};

// `path` if it is a checkpoint; its own, newest first, if it is an output folder; else none.
std::vector<std::filesystem::path> find_checkpoints(const std::filesystem::path& path);
// The one that `path` stands for: the first of those, unless a run has ended with
// export.which=best.
std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& path);
// Likewise, but it is an InputError if there is none.
std::filesystem::path require_checkpoint(const std::filesystem::path& path);

// Whether both name one place, be it by way of links, and whether or not it exists.
bool is_same_place(const std::filesystem::path& one, const std::filesystem::path& other);

// Renames `from`, whose files are synced, to `to`, and returns when that is on the disk too.
void publish_folder(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace sluice::checkpoint
