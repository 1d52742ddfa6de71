#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "src/train/divergence.h"
#include "src/train/output_folder.h"
#include "src/train/pacing.h"

namespace sluice::train {

// Which steps a run saves and which checkpoints it prunes, and which one it would go on from.
// Collective.
class SavePolicy {
 public:
  // Only the first rank has an `output`. It edits config.output if that moves.
  SavePolicy(runtime::ModelRunner& runner, config::Config& config, OutputFolder* output,
             DivergenceGuard& guard, runtime::Checkpointer::Extras extras)
      : runner_(runner),
        config_(config),
        output_(output),
        guard_(guard),
        extras_(std::move(extras)) {}

  void resume(const checkpoint::Checkpoint& checkpoint, std::optional<double> its_save_seconds);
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
  runtime::ModelRunner& runner_;
  config::Config& config_;
  OutputFolder* output_;
  DivergenceGuard& guard_;
  runtime::Checkpointer::Extras extras_;

  std::optional<std::filesystem::path> resumed_from_;  // until this job has saved
  std::optional<double> earlier_save_seconds_;
  std::optional<int64_t> saved_step_;  // of the output's newest checkpoint
  bool has_unsaved_updates_ = false;   // that no save has been tried on
  Pacing::Save owed_ = Pacing::Save::kNo;
};

}  // namespace sluice::train
