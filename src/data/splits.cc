#include "src/data/splits.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>
#include <string>
#include <string_view>

namespace sluice {
namespace {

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

}  // namespace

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

}  // namespace sluice
