#include "src/checkpoint/directory.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/weight_files.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
constexpr const char* kPartial = ".partial";
constexpr const char* kExtraMark = "best.txt";

// The N of every step-N`suffix` in `folder`. Other names are not Sluice's.
std::vector<int64_t> steps_in(const fs::path& folder, std::string_view suffix) {
  std::vector<int64_t> steps;
  if (!fs::exists(fs::symlink_status(folder))) return steps;
  if (!fs::is_directory(folder)) {
    throw InputError(str(folder), " is not a folder, or is a link to one that is gone. Restore it");
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    int64_t step = -1;
    std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == str(kPrefix, step, suffix)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater<>());
  return steps;
}

void sync_folder(const fs::path& folder) { File(folder, File::Mode::kRead).sync(); }

}  // namespace

std::vector<int64_t> CheckpointDirectory::steps() const { return steps_in(folder_, ""); }

fs::path CheckpointDirectory::path(int64_t step) const { return folder_ / str(kPrefix, step); }

fs::path CheckpointDirectory::partial(int64_t step) const {
  return folder_ / str(kPrefix, step, kPartial);
}

void CheckpointDirectory::start(int64_t step) const {
  clear_partials();
  if (fs::create_directories(folder_)) sync_folder(folder_.parent_path());
  fs::create_directory(partial(step));
}

void CheckpointDirectory::publish(int64_t step) const { publish_folder(partial(step), path(step)); }

void CheckpointDirectory::mark_as_extra(const fs::path& folder) {
  replace_file(folder / kExtraMark, "This step was saved for having done best so far.\n");
}

void CheckpointDirectory::prune(const CheckpointConfig& config,
                                const std::vector<int64_t>& best) const {
  std::vector<int64_t> all = steps();
  const int64_t newest = all.empty() ? 0 : all[0];
  const auto spared = std::ranges::find_first_of(best, all);
  std::ranges::stable_partition(all,
                                [&](int64_t it) { return !fs::exists(path(it) / kExtraMark); });
  for (size_t i = config.keep; i < all.size(); ++i) {
    if (all[i] == newest || (spared != best.end() && all[i] == *spared)) continue;
    if (config.keep_every && all[i] % *config.keep_every == 0) continue;
    if (config.resume.from && is_same_place(*config.resume.from, path(all[i]))) continue;
    std::error_code problem;
    fs::rename(path(all[i]), partial(all[i]), problem);
    if (problem) log::warning("cannot prune ", path(all[i]), ": ", problem.message());
  }
  clear_partials();
}

// NFS cannot remove a file that some process still has open.
void CheckpointDirectory::clear_partials() const {
  for (const int64_t step : steps_in(folder_, kPartial)) {
    std::error_code problem;
    fs::remove_all(partial(step), problem);
    if (problem) log::warning("cannot remove ", partial(step), " yet: ", problem.message());
  }
}

std::vector<fs::path> CheckpointDirectory::paths() const {
  std::vector<fs::path> all;
  for (const int64_t step : steps()) all.push_back(path(step));
  return all;
}

std::vector<fs::path> find_checkpoints(const fs::path& path) {
  if (!fs::is_directory(path)) return {};
  if (fs::exists(path / "rank-0.safetensors")) return {path};
  if (fs::exists(path / Manifest::kFileName) && !formats::has_model_weights(path) &&
      !fs::exists(path / formats::kAdapterWeightsFile)) {
    return {path};
  }
  return CheckpointDirectory(path).paths();
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  const std::vector<fs::path> found = find_checkpoints(path);
  if (found.empty()) return std::nullopt;
  std::ifstream file(path / "summary.json");
  const Json summary = Json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (!summary.contains("best_step") || summary.value("which", Json()) != "best") return found[0];
  const Json& step = summary["best_step"];
  fs::path best = CheckpointDirectory(path).path(step);
  if (fs::exists(best)) return best;
  throw InputError("the run in ", path, " did best at step ", step, ", which has no checkpoint. ",
                   "Name ", path / "model", ", or the checkpoint that you mean, such as ",
                   found[0]);
}

fs::path require_checkpoint(const fs::path& path) {
  const std::optional<fs::path> found = find_checkpoint(path);
  if (!found) {
    throw InputError(str(path), " is neither a checkpoint nor an output folder that has one");
  }
  return *found;
}

bool is_same_place(const fs::path& one, const fs::path& other) {
  const auto resolved = [](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path)) / "";
  };
  return resolved(one) == resolved(other);
}

void publish_folder(const fs::path& from, const fs::path& to) {
  sync_folder(from);
  fs::rename(from, to);
  sync_folder(fs::absolute(to).parent_path());
}

}  // namespace sluice::checkpoint
