#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "sluice/core/file.h"
#include "sluice/core/json.h"

namespace sluice::train {

// A run's metrics as TensorBoard events. Each job of the run adds a file to the folder, which is
// how a TensorBoard that is watching learns of a resume.
class TensorBoardLog {
 public:
  // Keeps what earlier jobs' files say of the first `steps_done` steps, and drops the rest.
  TensorBoardLog(const std::filesystem::path& folder, int64_t steps_done);

  // Takes a line of metrics.jsonl, and writes its scalars_of().
  void add(const Json& event);
  void sync() const { file_.sync(); }

 private:
  void append(std::string_view record);

  File file_;
  int64_t bytes_ = 0;
};

}  // namespace sluice::train
