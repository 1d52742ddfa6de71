#include "src/train/checkpointer.h"

#include <algorithm>
#include <utility>

#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/train/plan_report.h"
#include "src/train/saving.h"

namespace sluice {

Checkpointer::Checkpointer(Worker& worker, OutputFolder* output, const Algorithm& method,
                           DivergenceGuard& guard, std::function<RunRecord()> record)
    : worker_(worker),
      config_(worker.ready.config),
      output_(output),
      method_(method),
      guard_(guard),
      record_(std::move(record)) {}

void Checkpointer::resume(const Checkpoint& checkpoint, const RunRecord& record) {
  resumed_from_ = checkpoint.folder();
  const int64_t step = checkpoint.manifest().step;
  const auto is_own = [&] {
    return is_same_place(*resumed_from_, CheckpointDirectory(config_.output).path(step));
  };
  if (!worker_.first_rank_finds(is_own)) return;
  saved_step_ = step;
  if (record.hardware == hardware_of(worker_.ready)) earlier_save_seconds_ = record.save_seconds;
}

std::optional<double> Checkpointer::save(int64_t step, Pacing& pacing) {
  if (saved_step_ == step) return std::nullopt;
  has_unsaved_updates_ = false;
  worker_.engine().drain();
  const double began = seconds_now();
  guard_.require_sound_weights(step);
  follow_output();
  save_checkpoint(worker_, method_, step, [&] {
    RunRecord record = record_();
    record.save_seconds = seconds_now() - began;
    return record.to_json();
  });
  saved_step_ = step;
  resumed_from_.reset();
  const CheckpointDirectory directory(config_.output);
  worker_.on_first_rank([&] {
    // While gradients overflow, the older checkpoints may be the only ones that can be trained.
    if (!guard_.is_overflowing()) directory.prune(config_.checkpoint);
    output_->note_saved(step);
  });

  const double seconds = seconds_now() - began;
  log::info("Saved ", directory.path(step).string(), " in ", format_fixed(seconds, 1), " s");
  pacing.saved(seconds);
  return seconds;
}

std::optional<double> Checkpointer::save_if_due(int64_t step, Pacing& pacing, Pacing::Save due) {
  // A skipped step has nothing to add, so its save waits for the next that has.
  owed_ = std::max(owed_, due);
  if (owed_ == Pacing::Save::kNo || guard_.is_skipping()) return std::nullopt;
  if (std::exchange(owed_, Pacing::Save::kNo) == Pacing::Save::kYes) return save(step, pacing);

  follow_output();
  const Preparation& ready = worker_.ready;
  const auto has_room = [&] {
    return has_room_for_another_checkpoint(config_, ready.source, ready.layout(), ready.plan.ranks);
  };
  if (worker_.first_rank_finds(has_room)) return save(step, pacing);
  log::warning("step ", step, " is not saved, since the disk would then have no room for the ",
               "run's last checkpoint and its export");
  pacing.saved(std::nullopt);
  return std::nullopt;
}

// Such an error is thrown between two steps, where the state is whole.
void Checkpointer::rescue(int64_t step, Pacing& pacing) {
  if (!has_unsaved_updates_ || guard_.has_failed()) return;
  try {
    save(step, pacing);
  } catch (const std::exception& second) {
    if (!worker_.ready.world.is_shared(second)) throw;
    log::warning("the run could not be saved before it failed: ", second.what());
  }
}

void Checkpointer::follow_output() {
  const std::string path = worker_.ready.world.on_first_rank([&] {
    output_->find_again();
    return output_->path().string();
  });
  if (path != config_.output) worker_.ready.config.output = path;
}

std::string Checkpointer::way_on() const {
  if (resumed_from_ && guard_.has_failed() && !guard_.has_seen_finite_loss()) {
    return str(". The run has resumed from ", *resumed_from_, ", which may have diverged already: ",
               "give an earlier checkpoint as checkpoint.resume, with a new output");
  }
  if (!saved_step_ && !resumed_from_) return "";
  return str(". The last sound checkpoint is ",
             saved_step_ ? CheckpointDirectory(config_.output).path(*saved_step_) : *resumed_from_);
}

}  // namespace sluice
