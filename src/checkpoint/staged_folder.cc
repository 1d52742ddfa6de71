#include "src/checkpoint/staged_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/file_lock.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWork = ".sluice-partial";
constexpr const char* kLock = "lock";
constexpr const char* kEarlier = "earlier";

// Also through a link to a folder that is yet to be made.
fs::path follow_links(const fs::path& path) {
  constexpr int kMaxLinks = 40;
  fs::path target = (fs::weakly_canonical(fs::absolute(path)) / "").parent_path();
  for (int links = 0; links < kMaxLinks && fs::is_symlink(target); ++links) {
    target =
        (fs::weakly_canonical(target.parent_path() / fs::read_symlink(target)) / "").parent_path();
  }
  return target;
}

bool can_be_renamed(const fs::path& folder) {
  struct statx status{};
  statx(AT_FDCWD, folder.c_str(), 0, 0, &status);
  const bool is_mount_point = (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
                              file_system_of(folder) != file_system_of(folder.parent_path());
  return !is_mount_point && access(folder.parent_path().c_str(), W_OK) == 0;
}

// With the config last, since that is what makes the folder a model.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.filename() != kWork && entry.filename() != "lost+found") entries.push_back(entry);
  }
  std::ranges::partition(entries, [](const fs::path& entry) {
    return entry.filename() != "config.json" && entry.filename() != "adapter_config.json";
  });
  return entries;
}

}  // namespace

StagedFolder::StagedFolder(const fs::path& target, IfOccupied if_occupied)
    : target_(follow_links(target)),
      in_place_(fs::is_directory(target_) && (is_vacant(target_) || !can_be_renamed(target_))),
      work_(in_place_ ? target_ / kWork : fs::path(target_.string() + kWork)) {
  const auto require_room = [&] {
    if (if_occupied == IfOccupied::kSetAside || is_vacant(target_)) return;
    release();
    throw InputError(str(target), " exists already. Name a new or empty folder");
  };
  require_room();
  lock();
  require_room();  // the lock's last holder may have filled it
  fs::remove_all(path());
  fs::create_directory(path());
}

StagedFolder::~StagedFolder() { release(); }

void StagedFolder::lock() {
  std::error_code problem;
  fs::create_directories(work_, problem);
  if (problem) throw InputError("cannot write ", target_, ": ", problem.message());
  lock_ = try_lock(work_ / kLock);
  if (!lock_) {
    throw InputError("another export is writing ", target_,
                     ". Wait for it, or name another folder");
  }
}

void StagedFolder::release() {
  if (!lock_) return;
  std::error_code ignored;
  fs::remove_all(path(), ignored);
  fs::remove(work_ / kLock, ignored);
  lock_.reset();
  fs::remove(work_, ignored);  // unless the next writer is in it already
}

void StagedFolder::publish() const {
  if (in_place_) return publish_in_place();
  if (!is_vacant(target_)) {
    log::info("The earlier ", target_.string(), " is now ", set_aside(target_, kEarlier).string());
  }
  publish_folder(path(), target_);
}

void StagedFolder::publish_in_place() const {
  std::vector<fs::path> earlier = entries_of(target_);
  std::erase_if(earlier, [](const fs::path& it) {
    return it.filename().string().starts_with(kEarlier) && fs::is_directory(it);
  });
  if (!earlier.empty()) {
    fs::path aside = target_ / kEarlier;
    for (int copy = 2; !fs::create_directory(aside); ++copy) {
      aside = target_ / str(kEarlier, "-", copy);
    }
    std::ranges::reverse(earlier);
    for (const fs::path& entry : earlier) fs::rename(entry, aside / entry.filename());
    log::info("The earlier ", target_.string(), " is now ", aside.string());
  }
  for (const fs::path& entry : entries_of(path()))
    publish_folder(entry, target_ / entry.filename());
}

bool StagedFolder::is_vacant(const fs::path& folder) {
  return !fs::exists(folder) || (fs::is_directory(folder) && entries_of(folder).empty());
}

void StagedFolder::clear_leftovers(const fs::path& target) {
  const fs::path folder = follow_links(target);
  for (const fs::path& work : {folder / kWork, fs::path(folder.string() + kWork)}) {
    std::error_code ignored;
    if (fs::exists(work, ignored) && try_lock(work / kLock)) fs::remove_all(work, ignored);
  }
}

}  // namespace sluice::checkpoint
