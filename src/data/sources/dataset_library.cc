#include "src/data/sources/dataset_library.h"

#include <unistd.h>

#include <set>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>

#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "src/data/python.h"

#define XXH_INLINE_ALL  // so that the program needs no library for it
#include <xxhash.h>

namespace sluice::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHubDatasetPrefix = "hf:";

struct LibraryEntry {
  bool is_saved = false;  // by save_to_disk
  std::string place;      // a name on the hub, or a folder
  std::string config;     // these two are empty if the entry does not give them
  std::string split;
};

bool is_saved_dataset(const fs::path& folder) {
  std::error_code ignored;
  const auto has = [&](const char* file) { return fs::exists(folder / file, ignored); };
  return has("dataset_dict.json") || (has("state.json") && has("dataset_info.json"));
}

// What stands before and after the last `mark`.
std::pair<std::string, std::string> parted_at(const std::string& text, char mark) {
  const size_t at = text.rfind(mark);
  if (at == std::string::npos) return {text, ""};
  return {text.substr(0, at), text.substr(at + 1)};
}

LibraryEntry with_whole_path(LibraryEntry entry) {
  if (fs::is_directory(entry.place)) entry.place = fs::canonical(entry.place);
  return entry;
}

std::optional<LibraryEntry> library_entry(const std::string& name, const std::string& key) {
  LibraryEntry entry;
  if (std::error_code ignored; fs::exists(name, ignored)) {  // whatever signs its name has
    entry.place = name;
  } else {
    std::tie(entry.place, entry.split) = parted_at(name, '@');
  }
  entry.is_saved = !entry.place.empty() && is_saved_dataset(entry.place);
  if (entry.is_saved) return with_whole_path(entry);
  if (!name.starts_with(kHubDatasetPrefix) || fs::exists(name)) return std::nullopt;

  const std::string place = entry.place.substr(kHubDatasetPrefix.size());
  std::tie(entry.place, entry.config) = parted_at(place, ':');
  if (entry.place.empty() || entry.place.find(':') != std::string::npos ||
      entry.place.starts_with("//") || name.ends_with('@')) {
    throw InputError(key, " names ", fs::path(name), "; expected hf:NAME[:CONFIG][@SPLIT], such ",
                     "as hf:openai/gsm8k:main@train[:20%]");
  }
  return with_whole_path(entry);
}

// Changes when a file in the folder does. Reading them all would take too long for every call.
std::string stamp_of_folder(const fs::path& folder, const fs::path& cache) {
  std::set<std::string> lines;
  for (auto file = fs::recursive_directory_iterator(folder); file != fs::end(file); ++file) {
    const std::string name = file->path().filename();
    // Dataset.map() leaves its cache-*.arrow beside the data, which stays as it was.
    std::error_code ignored;
    if (name.starts_with('.') || name.starts_with("cache-") ||
        fs::equivalent(*file, cache, ignored)) {
      file.disable_recursion_pending();
    } else if (file->is_regular_file()) {
      lines.insert(str(file->path(), " ", file->file_size(), " ",
                       file->last_write_time().time_since_epoch().count()));
    }
  }
  return join(lines, "\n");
}

// Its file's path, without the extension.
fs::path stem_in_cache(const LibraryEntry& entry, const std::string& key, const fs::path& cache) {
  const auto& [is_saved, place, config, split] = entry;
  // Users may share a cache, but not this file, which is private.
  const std::string identity =
      str(geteuid(), '\n', place, '\n', config, '\n', split.empty() ? key : split, '\n',
          fs::is_directory(place) ? stamp_of_folder(place, cache) : "");
  return cache / str("dataset-", fs::path(place).filename().string(), "-", std::hex,
                     XXH3_64bits(identity.data(), identity.size()));
}

std::optional<fs::path> file_at_stem(const fs::path& stem) {
  for (const char* extension : {".parquet", ".jsonl"}) {
    if (fs::path file = stem.string() + extension; fs::exists(file)) return file;
  }
  return std::nullopt;
}

}  // namespace

bool is_unstored_dataset(const std::string& name, const std::string& key, const fs::path& cache) {
  const std::optional<LibraryEntry> entry = library_entry(name, key);
  return entry && !file_at_stem(stem_in_cache(*entry, key, cache));
}

std::optional<fs::path> stored_dataset(const std::string& name, const std::string& key,
                                       const fs::path& cache) {
  const std::optional<LibraryEntry> entry = library_entry(name, key);
  if (!entry) return std::nullopt;
  const fs::path stem = stem_in_cache(*entry, key, cache);
  if (std::optional<fs::path> file = file_at_stem(stem)) return file;
  const auto& [is_saved, place, config, split] = *entry;
  log::info(fs::is_directory(place) ? "Reading " : "Fetching ", name);
  try {
    return PythonCommand("store-dataset",
                         {is_saved ? "saved" : "hub", place, config, split, key, stem})
        .receive();
  } catch (const InputError& problem) {
    throw InputError(key, " names ", fs::path(name), ", but ", problem.what());
  }
}

}  // namespace sluice::data
