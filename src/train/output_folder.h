#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "sluice/core/file.h"
#include "sluice/core/json.h"
#include "src/config/config.h"

namespace sluice::train {

// Of summary.json.
enum class Status : uint8_t { kFinished, kStopped, kFailed };
constexpr auto enum_names(Status /*tag*/) { return std::array{"finished", "stopped", "failed"}; }

// It goes by the visible files, so it also knows a folder that was copied without its hidden ones.
bool holds_a_run(const std::filesystem::path& folder);

// A run's folder, and the lock that keeps other jobs out of it. Only the first rank has one.
class OutputFolder {
 public:
  // Changes nothing. An InputError if the folder is someone else's, or a live job's.
  explicit OutputFolder(const config::Config& config);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path model() const { return path_ / "model"; }

  // What earlier jobs have left.
  bool used() const { return std::filesystem::exists(path_ / "config.json"); }
  Json summary() const;  // empty if there is none that can be read
  // The step of the last checkpoint that was saved here, even if that is gone.
  std::optional<std::string> last_saved_step() const;
  // The text that the last job in the config's output had for a dotted key.
  static std::optional<std::string> last_setting(const config::Config& config,
                                                 const std::string& key);
  // Removes the unfinished checkpoints and exports of jobs that were killed.
  void clear_leftovers() const;

  // Makes the folder this run's. An InputError if another job has taken it meanwhile.
  void begin(const Json& config, const std::string& dropped);
  static void note_saved(const std::filesystem::path& path, int64_t step);
  // Follows the folder if it has been moved, and makes it again if it has been deleted. Returns
  // whether it had to.
  bool find_again();

  // Any rank may, and several at once. The first rank knows most, so no other replaces a summary.
  static void write_summary(const std::filesystem::path& path, int rank, const Json& summary);

  // Who has the folder at `path`, as any rank finds it. Ranks that share it find the same.
  static std::string holder(const std::filesystem::path& path);

 private:
  void lock();

  std::filesystem::path path_;
  std::optional<File> lock_;
  std::string config_;  // the content of config.json
};

}  // namespace sluice::train
