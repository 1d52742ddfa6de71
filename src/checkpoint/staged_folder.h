#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "sluice/core/file.h"

namespace sluice::checkpoint {

// A model's folder while it is being written. Nothing can load the target until it is whole, and
// no other process can write the same one meanwhile.
//
// A link is followed. The files are written beside the target, and renamed to it at once. A target
// that cannot or need not be replaced, as a mount point or an empty folder, has them written within
// it instead, and moved up with the config last.
class StagedFolder {
 public:
  // What becomes of a target that holds files. They are never deleted.
  enum class IfOccupied : uint8_t { kRefuse, kSetAside };

  StagedFolder(const std::filesystem::path& target, IfOccupied if_occupied);
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;
  ~StagedFolder();  // removes all that it has not published

  // Where to write.
  std::filesystem::path path() const { return work_ / "files"; }
  // The files must be synced.
  void publish() const;

  static bool is_vacant(const std::filesystem::path& folder);
  // Removes what a killed writer of `target` has left.
  static void clear_leftovers(const std::filesystem::path& target);

 private:
  void lock();
  void release();
  void publish_in_place() const;

  std::filesystem::path target_;
  bool in_place_;
  std::filesystem::path work_;
  std::optional<File> lock_;
};

}  // namespace sluice::checkpoint
