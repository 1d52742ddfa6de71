// Token files, kept under a hash of all that went into them.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "sluice/core/file.h"
#include "src/formats/token_file.h"

namespace sluice::data {

class Encoder;

// How far the sources have been turned into tokens.
struct SourcePlace {
  int32_t file = 0;
  int64_t pieces = 0;  // of that file: lines, records or blocks, as its reader counts
  std::string stats;   // so far, as EncodeStats::parse() takes them
};

// A token file in the making, in a private folder in the cache. It is saved as it grows, and if
// its job ends early, the next job that wants the same file takes it over.
class PartialTokenFile {
 public:
  static std::filesystem::path finished_path(const std::filesystem::path& cache,
                                             const std::string& name);
  // Clears away what killed jobs have left, unless it can be gone on with.
  static void sweep(const std::filesystem::path& cache);

  // `name` must tell apart all files of different content.
  PartialTokenFile(const std::filesystem::path& cache, const std::string& name, int64_t vocabulary);
  PartialTokenFile(const PartialTokenFile&) = delete;
  PartialTokenFile& operator=(const PartialTokenFile&) = delete;
  ~PartialTokenFile();

  formats::TokenFileWriter& writer() { return *writer_; }
  const SourcePlace& place() const { return place_; }

  // Says that the writer now holds just what comes before `place`.
  void reach(SourcePlace place);
  void save();  // reach() does so every second

  void publish(const std::filesystem::path& path);
  // Its folder will go with this object, even if there is something to go on from.
  void discard() { is_worth_keeping_ = false; }

 private:
  bool take_over(const std::filesystem::path& other, int64_t vocabulary);

  std::filesystem::path folder_;
  std::optional<File> lock_;
  std::optional<formats::TokenFileWriter> writer_;
  SourcePlace place_;
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
  bool is_worth_keeping_ = false;
};

// The absolute path that data.cache stands for.
std::filesystem::path cache_folder(const std::optional<std::string>& setting);

// The token file that `encoder` writes, which it is asked to do only if `folder` lacks a sound one.
// Jobs may share a folder without waiting for each other: each writes a partial token file of its
// own and then renames it, and all would write the same bytes.
std::filesystem::path cached_token_file(const std::filesystem::path& folder,
                                        const Encoder& encoder);

}  // namespace sluice::data
