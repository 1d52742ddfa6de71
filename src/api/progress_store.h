#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "src/engine/engine.h"

namespace sluice {

// A ShardedModel's checkpoints, in the trainer's format. Saving and loading are collective.
class ProgressStore {
 public:
  // `constants` is a checksum of what the model has beside its trained parameters.
  ProgressStore(std::string constants, int64_t keep)
      : constants_(std::move(constants)), keep_(keep) {}

  void save(Engine& engine, int64_t steps, const std::filesystem::path& folder);
  // The steps that had been taken; nothing if there is no checkpoint.
  std::optional<int64_t> load(Engine& engine, const std::filesystem::path& folder);
  // The weights have changed with no step, so no checkpoint so far is of this state.
  void note_change() { latest_.clear(); }

 private:
  std::string constants_;
  int64_t keep_;
  std::filesystem::path latest_;                // the checkpoint last saved or loaded
  std::vector<std::filesystem::path> damaged_;  // those that the last load passed over
};

}  // namespace sluice
