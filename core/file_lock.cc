#include "core/file_lock.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "sluice/core/log.h"

namespace sluice {

std::optional<File> try_lock(const std::filesystem::path& path) {
  File file(path, File::Mode::kUpdate);
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return std::nullopt;
    log::warning(path.parent_path(), " cannot be locked (", errno_text(),
                 "), so nothing keeps a second job out");
  }
  // The last holder may have removed the file between the opening and the locking.
  return lies_at(file, path) ? std::optional(std::move(file)) : std::nullopt;
}

bool lies_at(const File& file, const std::filesystem::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.descriptor(), &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace sluice
