#include "src/train/saving.h"

#include <algorithm>
#include <utility>

#include "sluice/core/log.h"
#include "src/runtime/first_rank.h"
#include "src/train/disk_space.h"

namespace sluice::train {

void SavePolicy::resume(const checkpoint::Checkpoint& checkpoint,
                        std::optional<double> its_save_seconds) {
  resumed_from_ = checkpoint.folder();
  const int64_t step = checkpoint.manifest().step;
  const auto is_own = [&] {
    return checkpoint::is_same_place(*resumed_from_,
                                     checkpoint::CheckpointDirectory(config_.output).path(step));
  };
  if (!runtime::on_first_rank(runner_.world(), is_own)) return;
  saved_step_ = step;
  earlier_save_seconds_ = its_save_seconds;
}

std::optional<double> SavePolicy::save(int64_t step, Pacing& pacing) {
  if (saved_step_ == step) return std::nullopt;
  has_unsaved_updates_ = false;
  runner_.runtime().store().drain();
  const double began = seconds_now();
  guard_.require_sound_weights(step);
  follow_output();
  const auto timed_record = [&] {
    Json record = extras_.record();
    record["save_seconds"] = seconds_now() - began;
    return record;
  };
  runner_.checkpointer().save(config_.output, step, {timed_record, extras_.add_files});
  saved_step_ = step;
  resumed_from_.reset();
  // While gradients overflow, the older checkpoints may be the only ones that can be trained.
  if (!guard_.is_overflowing()) runner_.checkpointer().prune(config_.output, config_.checkpoint);
  runtime::on_first_rank(runner_.world(), [&] { output_->note_saved(step); });

  const double seconds = seconds_now() - began;
  log::info("Saved ", checkpoint::CheckpointDirectory(config_.output).path(step).string(), " in ",
            format_fixed(seconds, 1), " s");
  pacing.saved(seconds);
  return seconds;
}

std::optional<double> SavePolicy::save_if_due(int64_t step, Pacing& pacing, Pacing::Save due) {
  // A skipped step has nothing to add, so its save waits for the next that has.
  owed_ = std::max(owed_, due);
  if (owed_ == Pacing::Save::kNo || guard_.is_skipping()) return std::nullopt;
  if (std::exchange(owed_, Pacing::Save::kNo) == Pacing::Save::kYes) return save(step, pacing);

  follow_output();
  const auto has_room = [&] {
    return has_room_for_another_checkpoint(config_, runner_.model(), runner_.world().size());
  };
  if (runtime::on_first_rank(runner_.world(), has_room)) return save(step, pacing);
  log::warning("step ", step, " is not saved, since the disk would then have no room for the ",
               "run's last checkpoint and its export");
  pacing.saved(std::nullopt);
  return std::nullopt;
}

// Such an error is thrown between two steps, where the state is whole.
void SavePolicy::rescue(int64_t step, Pacing& pacing) {
  if (!has_unsaved_updates_ || guard_.has_failed()) return;
  try {
    save(step, pacing);
  } catch (const std::exception& second) {
    if (!runner_.world().is_shared(second)) throw;
    log::warning("the run could not be saved before it failed: ", second.what());
  }
}

void SavePolicy::follow_output() {
  const std::string path = runner_.world().on_first_rank([&] {
    output_->find_again();
    return output_->path().string();
  });
  if (path != config_.output) config_.output = path;
}

std::string SavePolicy::way_on() const {
  if (resumed_from_ && guard_.has_failed() && !guard_.has_seen_finite_loss()) {
    return str(". The run has resumed from ", *resumed_from_, ", which may have diverged already: ",
               "give an earlier checkpoint as checkpoint.resume, with a new output");
  }
  if (!saved_step_ && !resumed_from_) return "";
  return str(". The last sound checkpoint is ",
             saved_step_ ? checkpoint::CheckpointDirectory(config_.output).path(*saved_step_)
                         : *resumed_from_);
}

}  // namespace sluice::train
