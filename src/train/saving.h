#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "src/train/best.h"
#include "src/train/divergence.h"
#include "src/train/output_folder.h"
#include "src/train/pacing.h"

namespace sluice::train {

// Which steps a run saves and which checkpoints it prunes, and which one it would go on from.
// Collective.
class SavePolicy {
 public:
  // What the run adds to a checkpoint. Both are asked when the save begins.
  struct Contents {
    std::function<Json()> record;
    std::function<void(const std::filesystem::path& folder)> add_files;
  };

  // Only the first rank has an `output`. It edits config.output if that moves.
  SavePolicy(runtime::ModelRunner& runner, config::Config& config, OutputFolder* output,
             DivergenceGuard& guard, const BestStep& best, Contents contents)
      : runner_(runner),
        config_(config),
        output_(output),
        guard_(guard),
        best_(best),
        contents_(std::move(contents)) {}

  void resume(const checkpoint::Checkpoint& checkpoint, std::optional<double> its_save_seconds);
  void note_update() { has_unsaved_updates_ = true; }
  // The weights are about to be an earlier step's, which must never be saved as this one's.
  void stop_saving() { has_unsaved_updates_ = false; }

  // Returns when the step's checkpoint is published.
  void save(int64_t step, Pacing& pacing);
  // Begins a save if one is due, which goes on beside the next steps.
  void save_if_due(int64_t step, Pacing& pacing, Pacing::Save due);
  // Likewise for a step that has just done best, unless it is saved or the run keeps no
  // checkpoints.
  void save_best(int64_t step, Pacing& pacing);
  // Drops a checkpoint that has been spared as the best, and is not that any more.
  void prune();
  // Both end the save that is under way, and throw its failure. The first does so only if that
  // takes no waiting, and the second returns whether there was one.
  void finish_if_written(Pacing& pacing);
  bool finish(Pacing& pacing);
  // Only waits for it, and is not collective.
  void await_save();
  // For a run that is about to fail with an error that all ranks share.
  void rescue(int64_t step, Pacing& pacing);

  // Points the config at the output, and returns whether that had been moved or deleted.
  bool follow_output();

  bool has_saved_in_output() const { return saved_step_.has_value(); }  // in this job or before
  std::optional<double> earlier_save_seconds() const { return earlier_save_seconds_; }
  // What to add to a failure's message. Not collective.
  std::string way_on() const;

 private:
  struct Pending {
    int64_t step;
    std::shared_ptr<double> seconds;  // on the first rank, once it is written
  };

  void begin(int64_t step, Pacing& pacing, runtime::Checkpointer::Staging staging,
             bool is_extra = false);
  void note_published(int64_t step);

  runtime::ModelRunner& runner_;
  config::Config& config_;
  OutputFolder* output_;
  DivergenceGuard& guard_;
  const BestStep& best_;
  Contents contents_;

  std::optional<Pending> pending_;
  std::optional<std::filesystem::path> resumed_from_;  // until this job has saved
  std::optional<double> earlier_save_seconds_;
  std::optional<int64_t> saved_step_;  // of the output's newest checkpoint
  bool has_unsaved_updates_ = false;   // that no save has been tried on
  Pacing::Save owed_ = Pacing::Save::kNo;
};

}  // namespace sluice::train
