#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "sluice/core/file.h"
#include "sluice/core/json.h"

namespace sluice::train {

// OUTPUT/completions.jsonl, which has some completions of each rollout. A run with none has no
// file.
class CompletionLog {
 public:
  explicit CompletionLog(const std::filesystem::path& output);

  // The first call drops the lines that an earlier job left from that step on.
  void add(int64_t step, const std::vector<Json>& completions);

  // The lines of at most `count` steps, which are spread from the first to the last.
  static std::vector<std::vector<Json>> read_some(const std::filesystem::path& output,
                                                  size_t count);

 private:
  void open_at(int64_t step);

  std::filesystem::path path_;
  std::optional<File> file_;
  int64_t bytes_ = 0;
};

}  // namespace sluice::train
