// Finds the files that data.train and data.eval name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "src/data/config.h"
#include "src/data/sources/file_format.h"

namespace sluice::data {

struct SourceFile {
  std::filesystem::path path;
  FileFormat format;
  int32_t source = 0;   // among those of its key
  std::string dataset;  // the user's name for it, if it is a data set's copy in the cache

  std::filesystem::path shown_path() const { return dataset.empty() ? path.string() : dataset; }
  // 'line 7 of "a.jsonl"', or the path alone for line 0.
  std::string describe(int64_t line) const;
};

struct Sources {
  std::vector<SourceFile> files;
  std::vector<std::filesystem::path> other_split;  // passed over, being named as another split
};

// The files that `listed` stand for, in that order. A folder, with those under it, or a pattern
// gives its files sorted by path, without hidden or empty ones. `key` is data.train or data.eval.
Sources find_sources(const DataSources& listed, const DataConfig& config, const std::string& key);

// " Did you mean ...?" if `path`, which does not exist, is close to one that does; else empty.
std::string suggest_path(const std::filesystem::path& path);

}  // namespace sluice::data
