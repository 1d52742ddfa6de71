#include "src/train/output_folder.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <vector>

#include "core/file_lock.h"
#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "sluice/core/numeric.h"
#include "src/checkpoint/directory.h"
#include "src/checkpoint/staged_folder.h"
#include "src/runtime/export.h"

namespace sluice::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMarker = ".sluice";  // a live job holds a lock on it
constexpr const char* kHolder = ".sluice.job";
constexpr const char* kLastSaved = ".sluice.saved";

bool lies_within(const fs::path& path, const fs::path& folder) {
  const fs::path within = fs::relative(path, folder);
  return !within.empty() && *within.begin() != "..";
}

// The cache and the swap folders. They may lie in the output, and are made before its marker is.
std::vector<std::string> scratch_folders(const config::Config& config) {
  std::vector<std::string> folders = config.memory.nvme_paths;
  if (config.data.cache) folders.push_back(*config.data.cache);
  for (const std::string& folder : folders) {
    for (const char* name : {"model", "checkpoints", "reference", "tensorboard", "trace"}) {
      if (!lies_within(folder, fs::path(config.output) / name)) continue;
      throw InputError(fs::path(folder), " is given for swapping or as data.cache, but the run ",
                       "needs that place for its ", name, ". Name another folder");
    }
  }
  return folders;
}

// An empty folder or a link to one may stand for `model` or `checkpoints`, to put them elsewhere.
std::set<fs::path> strangers_in(const fs::path& output, const std::vector<std::string>& scratch) {
  std::set<fs::path> names;
  if (!fs::exists(output)) return names;
  for (const fs::path& entry : fs::directory_iterator(output)) {
    const fs::path name = entry.filename();
    const bool is_prepared =
        (name == "model" || name == "checkpoints") && checkpoint::StagedFolder::is_vacant(entry);
    const auto is_in_it = [&](const fs::path& folder) { return lies_within(folder, entry); };
    if (name != "lost+found" && !is_prepared && std::ranges::none_of(scratch, is_in_it)) {
      names.insert(name);
    }
  }
  return names;
}

Json read_leniently(const fs::path& path) {
  if (!fs::is_regular_file(path)) return Json::object();
  const Json content = Json::parse(read_file(path, 16 * kMiB), nullptr, /*allow_exceptions=*/false);
  return content.is_object() ? content : Json();
}

std::optional<std::string> first_line(const fs::path& path) {
  if (!fs::exists(path)) return std::nullopt;
  const std::string text = read_file(path, kMiB);
  return text.substr(0, text.find('\n'));
}

}  // namespace

bool holds_a_run(const fs::path& folder) {
  if (!fs::exists(folder / "metrics.jsonl")) return false;
  const Json config = read_leniently(folder / "config.json");
  return config.contains("output") && config.contains("checkpoint") && config.contains("scaler");
}

OutputFolder::OutputFolder(const config::Config& config) : path_(config.output) {
  const fs::path existing = nearest_existing(path_);
  if (!fs::is_directory(existing) || access(existing.c_str(), W_OK | X_OK) != 0) {
    throw InputError("output is ", path_, ", but ", existing,
                     " is not a folder that you may write to");
  }
  const std::vector<std::string> scratch = scratch_folders(config);
  if (fs::exists(path_ / kMarker) || holds_a_run(path_)) {
    lock();
  } else if (const std::set<fs::path> names = strangers_in(path_, scratch); !names.empty()) {
    const std::vector first(names.begin(), std::ranges::next(names.begin(), 3, names.end()));
    throw InputError(
        "output is ", path_, ", which has files that Sluice did not make: ", join(first),
        names.size() > first.size() ? " and more" : "", ". Name a new or empty folder");
  }
}

void OutputFolder::lock() {
  lock_ = try_lock(path_ / kMarker);
  if (!lock_) {
    throw InputError("output is ", path_, ", which a running job is using (", holder(path_),
                     "). Wait for it, or name another folder");
  }
  // In place, so that a full disk does not keep a job from clearing it.
  const File note(path_ / kHolder, File::Mode::kUpdate);
  note.write(0, str("process ", getpid(), " on ", host_name(), "\n"));
  note.sync();  // other nodes read it
}

Json OutputFolder::summary() const {
  const fs::path path = path_ / "summary.json";
  Json summary = read_leniently(path);
  if (summary.is_object()) return summary;
  log::warning(path, " is damaged, so the run goes by its checkpoints alone");
  return Json::object();
}

std::optional<std::string> OutputFolder::last_saved_step() const {
  return first_line(path_ / kLastSaved);
}

std::optional<std::string> OutputFolder::last_setting(const config::Config& config,
                                                      const std::string& key) {
  std::string pointer = "/" + key;
  std::ranges::replace(pointer, '.', '/');
  const Json all = read_leniently(fs::path(config.output) / "config.json").flatten();
  const auto found = all.find(pointer);
  return found != all.end() && found->is_string() ? std::optional<std::string>(*found)
                                                  : std::nullopt;
}

void OutputFolder::clear_leftovers() const {
  if (!lock_) return;
  checkpoint::CheckpointDirectory(path_).clear_partials();
  runtime::clear_export_leftovers(model());
}

void OutputFolder::begin(const Json& config, const std::string& dropped) {
  fs::create_directories(path_);
  if (!lock_) {
    lock();
    if (used()) {
      throw InputError("output is ", path_, ", which another job has used since this one started. ",
                       "Run it again to go on from there, or name another folder");
    }
  }
  fs::remove(path_ / "summary.json");
  config_ = to_text(config, 2) + "\n";
  replace_file(path_ / "config.json", config_);
  if (dropped.empty()) {
    fs::remove(path_ / "dropped.jsonl");
  } else {
    replace_file(path_ / "dropped.jsonl", dropped);
    log::info("The dropped records are listed in ", (path_ / "dropped.jsonl").string());
  }
}

void OutputFolder::note_saved(const fs::path& path, int64_t step) {
  replace_file(path / kLastSaved, str(step, "\n"));
}

bool OutputFolder::find_again() {
  if (lies_at(*lock_, path_ / kMarker)) return false;
  std::error_code ignored;
  const fs::path marker = fs::read_symlink(str("/proc/self/fd/", lock_->descriptor()), ignored);
  if (marker.filename() == kMarker && lies_at(*lock_, marker)) {
    log::warning(path_, " has been moved to ", marker.parent_path(), ", and the run goes on there");
    path_ = marker.parent_path();
    return true;
  }
  log::warning(path_, " has been deleted, so it is made again");
  fs::create_directories(path_);
  lock();
  replace_file(path_ / "config.json", config_);
  return true;
}

void OutputFolder::write_summary(const fs::path& path, int rank, const Json& summary) {
  if (rank > 0 && fs::exists(path / "summary.json")) return;
  const fs::path own = path / str(".summary-", rank, ".json");
  replace_file(own, to_text(summary, 2) + "\n");
  fs::rename(own, path / "summary.json");
}

std::string OutputFolder::holder(const fs::path& path) {
  return first_line(path / kHolder).value_or("no one");
}

}  // namespace sluice::train
