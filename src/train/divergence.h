#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "src/objectives/algorithm.h"
#include "src/train/resume.h"

namespace sluice::train {

// Tells a run that has diverged from one that has met a bad batch, and ends the former with an
// Error on all ranks. Collective.
//
// Only sound weights are saved
//
// An update can leave weights that are finite, but so large that no loss is. The next step would
// show it, but by then a save has pruned the older checkpoints, and the last step has no next. So
// before each save and export, the weights are tried on a row that had a finite loss before.
class DivergenceGuard {
 public:
  DivergenceGuard(runtime::ModelRunner& runner, objectives::ObjectiveType objective)
      : runner_(runner), objective_(objective) {}

  void resume(const RunRecord& record);
  void record_in(RunRecord& record) const;

  // Warns of a skipped step. `loss_scale` is the one that it was taken with.
  void after_step(int64_t step, const objectives::Algorithm::Outcome& outcome, float loss_scale);
  void require_sound_weights(int64_t step);
  // The same, and that the run has trained at all and ends on a finite loss.
  void require_sound_ending(int64_t step);
  void require_finite(const objectives::Metrics& evaluation);

  bool has_failed() const { return has_failed_; }
  bool has_seen_finite_loss() const { return trial_.has_value(); }
  bool is_skipping() const { return skips_in_a_row_ > 0; }
  bool is_overflowing() const { return overflowing_; }  // also in fp16's search for a scale

 private:
  engine::ParameterStore& store() const { return runner_.runtime().store(); }
  std::string describe(int64_t step, const engine::StepResult& result);
  void fail(const std::string& finding);  // throws

  runtime::ModelRunner& runner_;
  objectives::ObjectiveType objective_;
  std::optional<runtime::RankBatch> trial_;
  std::optional<int64_t> tried_after_;  // so many updates
  int64_t skips_in_a_row_ = 0;          // not counting fp16's search for a scale
  bool has_stepped_ = false;
  bool last_loss_is_finite_ = true;
  bool overflowing_ = false;
  bool has_failed_ = false;
};

}  // namespace sluice::train
