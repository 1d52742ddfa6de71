// Files whose every failure is reported with the path and the cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "sluice/core/buffer.h"

namespace sluice {

// The system's description of the current errno.
std::string errno_text();

// An open file. Failing to open or read one is an InputError; failing to write one is an Error.
// Reads and writes name their offset, so threads may share it.
class File {
 public:
  enum class Mode : uint8_t {
    kRead,
    kReplace,  // creates it, or empties it
    kUpdate,   // creates it, or keeps its content
  };

  File(std::filesystem::path path, Mode mode);
  // A private file with no name, which is gone when it is closed. Its path() is `folder`, which is
  // made if need be.
  static File unnamed_in(const std::filesystem::path& folder);
  // Likewise, but in memory. Its path() is `name`.
  static File in_memory(const std::string& name);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  // Both transfer every byte or throw.
  void read(int64_t offset, Buffer to) const;
  void write(int64_t offset, Buffer from) const;
  void write(int64_t offset, std::string_view text) const;

  // Returns when the content is on the disk.
  void sync() const;

 private:
  File(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// A whole file, or pipe, of at most `max_bytes`.
std::string read_file(const std::filesystem::path& path, int64_t max_bytes);

// Readers see the old content or the new, never a part.
void replace_file(const std::filesystem::path& path, std::string_view text);

// Small files, by their names within a folder.
using FolderContent = std::map<std::string, std::string>;
void write_files(const std::filesystem::path& folder, const FolderContent& files);

// Renames `path` to `path.label`, or to `path.label-2` and so on if that is taken.
std::filesystem::path set_aside(const std::filesystem::path& path, std::string_view label);

// `path`, or the first folder above it that exists.
std::filesystem::path nearest_existing(const std::filesystem::path& path);

// What this user can still write to the file system of `path`, which need not exist yet.
int64_t free_disk_bytes(const std::filesystem::path& path);

// Equal for two paths, which need not exist yet, if they are on the same file system.
uint64_t file_system_of(const std::filesystem::path& path);

}  // namespace sluice
