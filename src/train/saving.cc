#include "src/train/saving.h"

#include <algorithm>
#include <utility>

#include "sluice/core/log.h"
#include "src/runtime/first_rank.h"
#include "src/train/disk_space.h"

namespace sluice::train {

using Staging = runtime::Checkpointer::Staging;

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

void SavePolicy::begin(int64_t step, Pacing& pacing, Staging staging, bool is_extra) {
  has_unsaved_updates_ = false;
  const double began = seconds_now();
  guard_.require_sound_weights(step);
  follow_output();

  const auto seconds = std::make_shared<double>();
  const auto note_time = [began, seconds](Json& record) {
    record["save_seconds"] = *seconds = seconds_now() - began;
  };
  // While gradients overflow, the older checkpoints may be the only ones that can be trained.
  const auto tidy_up = [step, began, output = config_.output, keeping = config_.checkpoint,
                        best = keeps_best(config_) ? best_.steps() : std::vector<int64_t>(),
                        prunes = !guard_.is_overflowing()] {
    const checkpoint::CheckpointDirectory directory(output);
    if (prunes) directory.prune(keeping, best);
    log::info("Saved ", directory.path(step).string(), " in ",
              format_fixed(seconds_now() - began, 1), " s");
    OutputFolder::note_saved(output, step);
  };
  const auto add_files = [&](const std::filesystem::path& folder) {
    contents_.add_files(folder);
    if (is_extra) checkpoint::CheckpointDirectory::mark_as_extra(folder);
  };
  runner_.checkpointer().begin_save(config_.output, step,
                                    {contents_.record(), add_files, note_time, tidy_up}, staging);
  pending_ = {step, seconds};
  pacing.began_save();
}

bool SavePolicy::finish(Pacing& pacing) {
  if (!pending_) return false;
  const auto [step, seconds] = std::exchange(pending_, std::nullopt).value();
  try {
    runner_.checkpointer().finish_save();
  } catch (const Error& error) {
    if (!runner_.world().is_shared(error) || !follow_output()) throw;
    log::warning("the save of step ", step, " has lost its folder, so the run saves again");
    owed_ = Pacing::Save::kYes;
    pacing.saved(std::nullopt);
    return true;
  }
  note_published(step);
  pacing.saved(*seconds);
  return true;
}

void SavePolicy::note_published(int64_t step) {
  saved_step_ = step;
  resumed_from_.reset();
}

void SavePolicy::finish_if_written(Pacing& pacing) {
  if (pending_ && runner_.checkpointer().has_written()) finish(pacing);
}

void SavePolicy::save(int64_t step, Pacing& pacing) {
  finish(pacing);
  while (saved_step_ != step) {  // more than once only if the output is moved meanwhile
    begin(step, pacing, Staging::kLittle);
    finish(pacing);
  }
}

void SavePolicy::save_if_due(int64_t step, Pacing& pacing, Pacing::Save due) {
  // A skipped step has nothing to add, so its save waits for the next that has.
  owed_ = std::max(owed_, due);
  if (owed_ == Pacing::Save::kNo || guard_.is_skipping()) return;
  finish(pacing);
  follow_output();
  const auto has_room = [&] {
    return has_room_for_another_checkpoint(config_, runner_.model(),
                                           runner_.runtime().plan().mesh.shards);
  };
  if (std::exchange(owed_, Pacing::Save::kNo) == Pacing::Save::kYes ||
      runtime::on_first_rank(runner_.world(), has_room)) {
    return begin(step, pacing, Staging::kSpare);
  }
  log::warning("step ", step, " is not saved, since the disk would then have no room for the ",
               "run's last checkpoint and its export");
  pacing.saved(std::nullopt);
}

void SavePolicy::save_best(int64_t step, Pacing& pacing) {
  if (!keeps_best(config_) || saved_step_ == step || (pending_ && pending_->step == step)) return;
  finish(pacing);
  begin(step, pacing, Staging::kSpare, /*is_extra=*/true);
}

void SavePolicy::prune() {
  if (!keeps_best(config_) || !saved_step_ || guard_.is_overflowing()) return;
  runtime::on_first_rank(runner_.world(), [&] {
    checkpoint::CheckpointDirectory(config_.output).prune(config_.checkpoint, best_.steps());
  });
}

// Such an error is thrown between two steps, where the state is whole.
void SavePolicy::rescue(int64_t step, Pacing& pacing) {
  try {
    finish(pacing);
    if (has_unsaved_updates_ && !guard_.has_failed()) save(step, pacing);
  } catch (const std::exception& second) {
    if (!runner_.world().is_shared(second)) throw;
    log::warning("the run could not be saved before it failed: ", second.what());
  }
}

void SavePolicy::await_save() {
  if (!pending_) return;
  runner_.checkpointer().await_save();
  std::error_code unknown;
  if (std::filesystem::exists(checkpoint::CheckpointDirectory(config_.output).path(pending_->step),
                              unknown))
    note_published(pending_->step);
}

bool SavePolicy::follow_output() {
  const bool was_lost =
      runtime::on_first_rank(runner_.world(), [&] { return output_->find_again(); });
  if (was_lost)
    config_.output = runner_.world().on_first_rank([&] { return output_->path().string(); });
  return was_lost;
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
