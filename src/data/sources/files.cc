#include "src/data/sources/files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <map>
#include <ranges>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "sluice/core/error.h"
#include "src/data/encode/cache.h"
#include "src/data/sources/dataset_library.h"

namespace sluice::data {
namespace {

// A data set's folder often holds its test split beside the one to train on. Hugging Face's
// datasets tells them apart by words in the names of files and folders, and so does this.
enum class Split : uint8_t { kUnnamed, kTrain, kHeldOut };

namespace fs = std::filesystem;

Split split_called(std::string_view word) {
  constexpr auto kHeldOutWords = std::to_array<std::string_view>(
      {"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"});
  if (word == "train" || word == "training") return Split::kTrain;
  return std::ranges::count(kHeldOutWords, word) > 0 ? Split::kHeldOut : Split::kUnnamed;
}

// In lower case.
std::vector<std::string> words_of(std::string name) {
  for (char& letter : name) {
    const bool separates = std::string_view("-._/0123456789").find(letter) != std::string::npos;
    letter = separates ? ' ' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  std::vector<std::string> words;
  std::istringstream stream(name);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// Without its extensions, and without the "of" of test-00000-of-00002.
std::vector<std::string> words_in_stem(const std::string& name) {
  std::vector<std::string> words = words_of(name.substr(0, name.find('.')));
  std::erase(words, "of");
  return words;
}

// As test-01.txt and dev do, and "A test of time.txt" does not.
Split named_alone_by(const fs::path& name) {
  const std::vector<std::string> words = words_in_stem(name);
  return words.size() == 1 ? split_called(words[0]) : Split::kUnnamed;
}

// A later word outranks an earlier one: alpaca_eval-train.json.
Split mentioned_by(const fs::path& name) {
  Split split = Split::kUnnamed;
  for (const std::string& word : words_of(name)) {
    if (split_called(word) != Split::kUnnamed) split = split_called(word);
  }
  return split;
}

// A name that says nothing else outranks one that does, and a file's its folder's.
Split split_of(const fs::path& path) {
  std::vector<fs::path> names(path.begin(), path.end());
  std::ranges::reverse(names);
  for (const auto read : {named_alone_by, mentioned_by}) {
    for (const fs::path& name : names) {
      if (const Split split = read(name); split != Split::kUnnamed) return split;
    }
  }
  return Split::kUnnamed;
}

// With no training split beside it, a file may have any word in its title: unit_test_writing.jsonl.
bool is_plainly_held_out(const fs::path& path, bool may_be_text) {
  return std::ranges::any_of(path, [&](const fs::path& name) {
    if (may_be_text) return named_alone_by(name) == Split::kHeldOut;
    std::vector<std::string> words = words_of(name.stem());
    std::erase_if(words, [](const auto& it) { return it == "of" || it.starts_with("json"); });
    return !words.empty() && (split_called(words.front()) == Split::kHeldOut ||
                              split_called(words.back()) == Split::kHeldOut);
  });
}

fs::path shared_folder(const std::vector<SourceFile>& files) {
  fs::path folder = files.front().path.parent_path();
  for (const SourceFile& file : files) {
    while (std::ranges::mismatch(folder, file.path).in1 != folder.end()) {
      folder = folder.parent_path();
    }
  }
  return folder;
}

// That of each file. Only what follows the folder that they share has a bearing on it.
std::vector<Split> splits_of(const std::vector<SourceFile>& files) {
  const fs::path folder = shared_folder(files);
  const auto name_within = [&](const SourceFile& it) { return it.path.lexically_relative(folder); };
  std::vector<Split> splits(files.size());
  std::ranges::transform(files, splits.begin(), split_of, name_within);
  if (std::ranges::count(splits, Split::kTrain) > 0) return splits;
  for (size_t i = 0; i < files.size(); ++i) {
    if (!is_plainly_held_out(name_within(files[i]), files[i].format.may_be_text())) {
      splits[i] = Split::kUnnamed;
    }
  }
  return splits;
}

namespace fs = std::filesystem;

using Paths = std::set<fs::path>;

bool is_pattern(const std::string& name) { return name.find_first_of("*?[") != std::string::npos; }

// The empty path is the working folder.
bool is_folder(const fs::path& path) { return path.empty() || fs::is_directory(path); }

// The entries of `folder` that match `pattern`. As in a shell, a wildcard skips hidden ones.
Paths matches_in(const fs::path& folder, const std::string& pattern) {
  Paths found;
  if (!is_folder(folder)) return found;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
    const fs::path name = entry.path().filename();
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0) found.insert(folder / name);
  }
  return found;
}

// `root` and all that is under it. Links are followed, but a folder is entered only once.
Paths tree_of(const fs::path& root) {
  Paths found;
  Paths entered;
  for (Paths pending{root}; !pending.empty();) {
    const fs::path path = pending.extract(pending.begin()).value();
    if (is_folder(path) && !entered.insert(fs::canonical(path / ".")).second) continue;
    found.insert(path);
    pending.merge(matches_in(path, "*"));
  }
  return found;
}

Paths expand(const fs::path& pattern) {
  Paths found{fs::path()};
  for (const fs::path& part : pattern) {
    Paths next;
    for (const fs::path& base : found) {
      if (part == "**") {
        next.merge(tree_of(base));
      } else if (is_pattern(part)) {
        next.merge(matches_in(base, part));
      } else if (fs::exists(base / part)) {
        next.insert(base / part);
      }
    }
    found = std::move(next);
  }
  return found;
}

Paths files_named(const std::string& name, const std::string& key) {
  const bool exists = fs::exists(name);
  const Paths roots = exists ? Paths{name} : expand(name);
  if (roots.empty()) {
    throw InputError(key, " names ", fs::path(name), ", which ",
                     is_pattern(name) ? "matches nothing" : "does not exist",
                     fs::path(name).is_relative() ? str(" in ", fs::current_path()) : "", ".",
                     suggest_path(name));
  }
  Paths files;
  for (const fs::path& root : roots) {
    for (const fs::path& path : tree_of(root)) {
      if (is_folder(path)) continue;
      if (!fs::is_regular_file(path)) {
        throw InputError(key, " names ", path, ", which is a pipe, a device or a broken link. ",
                         "Data is read more than once, so give a regular file");
      }
      if (fs::file_size(path) > 0) files.insert(path);
    }
  }
  if (files.empty()) throw InputError(key, " names ", fs::path(name), ", which is empty");
  return files;
}

// Among many documents, one may well start like JSON.
void follow_the_majority(std::vector<SourceFile>& files) {
  std::map<fs::path, int64_t> text_lead;  // by extension
  for (const SourceFile& file : files) {
    text_lead[file.path.extension()] += file.format.may_be_text() ? 1 : -1;
  }
  for (SourceFile& file : files) {
    if (file.format.is_guess && !file.format.may_be_text() &&
        text_lead[file.path.extension()] > 0) {
      file.format.layout = FileLayout::kText;
    }
  }
}

// Text beside records is most likely their README, which nobody means to train on.
void require_one_kind(const std::vector<SourceFile>& files, const std::string& name,
                      const std::string& key) {
  const auto is_text = [](const SourceFile& file) { return file.format.may_be_text(); };
  const auto text = std::ranges::find_if(files, is_text);
  const auto records = std::ranges::find_if_not(files, is_text);
  if (text == files.end() || records == files.end()) return;
  throw InputError(
      key, " names ", fs::path(name), ", which has both plain text and records: ", text->path,
      " and ", records->path, ". ",
      records->format.is_guess ? "If all of it is text, set data.format=text. Else list"
                               : "Choose with a pattern such as *.jsonl, or list",
      " the files that you mean");
}

bool is_also_trained(const std::string& name, const DataConfig& config) {
  auto trained = config.train | std::views::transform(&DataSource::paths) | std::views::join;
  return std::ranges::any_of(trained, [&](const std::string& other) {
    std::error_code ignored;
    return other == name || fs::equivalent(other, name, ignored);
  });
}

void add_sources(const std::string& name, const DataConfig& config, const std::string& key,
                 int32_t source, Sources& sources) {
  if (const auto stored = stored_dataset(name, key, cache_folder(config.cache))) {
    sources.files.push_back({*stored, detect_format(*stored, config), source, name});
    return;
  }
  std::vector<SourceFile> found;
  for (const fs::path& path : files_named(name, key)) {
    found.push_back({path, detect_format(path, config), source});
  }
  follow_the_majority(found);

  const std::vector<Split> splits = splits_of(found);
  const auto count = [&](Split split) { return std::ranges::count(splits, split); };
  const bool wants_held_out = key == "data.eval";
  // A name that gives only held-out files means just those.
  const bool chooses =
      count(Split::kHeldOut) > 0 && count(Split::kHeldOut) < std::ssize(splits) &&
      (!wants_held_out || count(Split::kTrain) > 0 || is_also_trained(name, config));
  std::vector<SourceFile> taken;
  for (size_t i = 0; i < found.size(); ++i) {
    if (chooses && (splits[i] == Split::kHeldOut) != wants_held_out) {
      sources.other_split.push_back(found[i].path);
    } else {
      taken.push_back(found[i]);
    }
  }
  require_one_kind(taken, name, key);
  std::ranges::move(taken, std::back_inserter(sources.files));
}

}  // namespace

std::string SourceFile::describe(int64_t line) const {
  if (line == 0) return str(shown_path());
  const bool has_lines = dataset.empty() && format.layout != FileLayout::kParquet &&
                         format.layout != FileLayout::kNumpy;
  return str(has_lines ? "line " : "row ", line, " of ", shown_path());
}

Sources find_sources(const DataSources& listed, const DataConfig& config, const std::string& key) {
  Sources sources;
  try {
    for (int32_t source = 0; source < std::ssize(listed); ++source) {
      const DataConfig own = config.of(listed[source]);
      for (const std::string& name : listed[source].paths)
        add_sources(name, own, key, source, sources);
    }
  } catch (const fs::filesystem_error& problem) {
    throw InputError(key, ": cannot read ", problem.path1(), ": ", problem.code().message());
  }
  return sources;
}

std::string suggest_path(const fs::path& path) {
  const fs::path folder = path.parent_path();
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder.empty() ? "." : folder, ignored)) {
    names.push_back(entry.path().filename());
  }
  const std::optional<std::string> guess = nearest(path.filename().string(), names);
  return guess ? str(" Did you mean ", folder / *guess, "?") : "";
}

}  // namespace sluice::data
