#include "src/train/divergence.h"

#include <algorithm>
#include <cmath>

#include "sluice/core/log.h"
#include "src/objectives/next_token.h"

namespace sluice::train {
namespace {

constexpr int64_t kMaxSkipsInARow = 20;

// The first row that has a loss, if this rank has any.
runtime::RankBatch one_row_of(const runtime::RankBatch& batch) {
  const auto row =
      std::ranges::find_if(batch.rows, [](const data::Row& it) { return it.trained_tokens() > 0; });
  return row == batch.rows.end() ? runtime::RankBatch() : runtime::RankBatch{{*row}, {0}};
}

}  // namespace

void DivergenceGuard::resume(const RunRecord& record) {
  skips_in_a_row_ = record.skips_in_a_row;
  last_loss_is_finite_ = record.last_loss_is_finite;
}

void DivergenceGuard::record_in(RunRecord& record) const {
  record.skips_in_a_row = skips_in_a_row_;
  record.last_loss_is_finite = last_loss_is_finite_;
}

// All ranks decide alike, since they have reduced the same statistics.
void DivergenceGuard::after_step(int64_t step, const objectives::Algorithm::Outcome& outcome,
                                 float loss_scale) {
  if (outcome.batch.trained_tokens == 0) return;
  const engine::StepResult& result = outcome.result;
  has_stepped_ = true;
  last_loss_is_finite_ = std::isfinite(outcome.metrics[0].second);
  if (last_loss_is_finite_) trial_ = one_row_of(outcome.batch.mine);
  overflowing_ = !result.applied;
  if (result.applied) skips_in_a_row_ = 0;
  // A lower scale cures the gradient's overflow, as fp16 is meant to work, but not the loss's.
  if (result.applied || (result.scale == ScaleOutcome::kSearching && last_loss_is_finite_)) return;

  const std::string finding = describe(step, result);
  if (result.partly_applied) {
    fail(finding + ", and under optimizer.overlap=backward that is known too late to skip it");
  }
  if (result.scale == ScaleOutcome::kAtFloor) {
    fail(str(finding, ", with the loss scale at its floor of ", loss_scale));
  }
  if (++skips_in_a_row_ >= kMaxSkipsInARow) {
    fail(str(finding, ", which makes ", skips_in_a_row_, " such steps in a row"));
  }
  log::warning(finding, ", so the step is skipped");
}

std::string DivergenceGuard::describe(int64_t step, const engine::StepResult& result) {
  if (!result.non_finite_unit) return str("the loss is not finite at step ", step);
  const int unit = *result.non_finite_unit;
  const std::string name =
      runner_.layout().units[unit].name_at(store().shards().find_non_finite(unit));
  return str("the gradient of ", name, " is not finite at step ", step,
             last_loss_is_finite_ ? "" : ", nor is the loss");
}

void DivergenceGuard::require_sound_weights(int64_t step) {
  if (!has_stepped_ || tried_after_ == store().updates()) return;
  if (!trial_) fail(str("no loss up to step ", step, " has been finite"));
  runner_.note("trying the weights");
  if (!std::isfinite(objectives::summed_next_token_loss(runner_, *trial_))) {
    fail(str("the run has diverged: after step ", step, " the loss is not finite on data where it ",
             "was before"));
  }
  tried_after_ = store().updates();
}

void DivergenceGuard::require_sound_ending(int64_t step) {
  require_sound_weights(step);
  if (!last_loss_is_finite_) fail(str("the loss of the last step, ", step, ", is not finite"));
  if (store().updates() == 0) {
    fail(str("all ", step, " steps were skipped, so the model is as it was"));
  }
}

void DivergenceGuard::require_finite(const objectives::Metrics& evaluation) {
  const bool has_loss = objective_ != objectives::ObjectiveType::kGrpo;
  if (has_loss && !std::isfinite(evaluation[0].second)) {
    fail("the loss on data.eval is not finite");
  }
}

void DivergenceGuard::fail(const std::string& finding) {
  has_failed_ = true;
  const bool is_fp16 = runner_.layout().precision == DType::kFp16;
  const bool has_trained = store().updates() > 0;
  runner_.world().together([&] {
    throw Error(finding, has_trained ? ". Try a lower optimizer.lr" : ". Check the model's weights",
                is_fp16 ? ", or use bf16" : "");
  });
}

}  // namespace sluice::train
