#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "src/train/divergence.h"
#include "src/train/output_folder.h"
#include "src/train/pacing.h"

namespace sluice {

// A run's checkpoints: it saves and prunes them, and knows which one the run would go on from.
// Collective.
class Checkpointer {
 public:
  // Only the first rank has an `output`. On that rank, `record` is asked for each checkpoint's.
  Checkpointer(Worker& worker, OutputFolder* output, const Algorithm& method,
               DivergenceGuard& guard, std::function<RunRecord()> record);

  void resume(const Checkpoint& checkpoint, const RunRecord& record);
  void note_update() { has_unsaved_updates_ = true; }

  // Both return the seconds that they took, or nothing if they have not saved.
  std::optional<double> save(int64_t step, Pacing& pacing);
  std::optional<double> save_if_due(int64_t step, Pacing& pacing, Pacing::Save due);
  // For a run that is about to fail with an error that all ranks share.
  void rescue(int64_t step, Pacing& pacing);

  // Points the config at the output, if that has been moved.
  void follow_output();

  bool has_saved_in_output() const { return saved_step_.has_value(); }  // in this job or before
  std::optional<double> earlier_save_seconds() const { return earlier_save_seconds_; }
  // What to add to a failure's message. Not collective.
  std::string way_on() const;

 private:
  Worker& worker_;
  const Config& config_;
  OutputFolder* output_;
  const Algorithm& method_;
  DivergenceGuard& guard_;
  std::function<RunRecord()> record_;

  std::optional<std::filesystem::path> resumed_from_;  // until this job has saved
  std::optional<double> earlier_save_seconds_;
  std::optional<int64_t> saved_step_;  // of the output's newest checkpoint
  bool has_unsaved_updates_ = false;   // that no save has been tried on
  Pacing::Save owed_ = Pacing::Save::kNo;
};

}  // namespace sluice
