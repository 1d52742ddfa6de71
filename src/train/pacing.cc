#include "src/train/pacing.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "core/host.h"

namespace sluice::train {
namespace {

// A busy shared file system.
constexpr double kAssumedSaveBytesPerSecond = 300e6;
// A guess below this may be several times off, and still be within the time to leave.
constexpr double kWorthTimingSeconds = 0.5;
// To leave: freeing memory, finalizing MPI.
constexpr double kExitSeconds = 2;

std::optional<double> find_deadline(const config::TrainSettings& train) {
  std::optional<double> deadline;
  if (train.max_time) deadline = seconds_now() - process_age_seconds() + *train.max_time;
  // Slurm sets this from version 23.02 on, and Sluice's batch script does before that.
  const char* variable = std::getenv("SLURM_JOB_END_TIME");
  const double end = variable != nullptr ? std::strtod(variable, nullptr) : 0;
  if (end > 0) {
    const double slurms = seconds_now() + end - static_cast<double>(std::time(nullptr));
    deadline = std::min(slurms, deadline.value_or(slurms));
  }
  return deadline;
}

}  // namespace

Pacing::Pacing(World& world, const config::Config& config, const StopSignals* signals,
               int64_t checkpoint_bytes, std::optional<double> save_seconds)
    : world_(world),
      saving_(config.checkpoint),
      signals_(signals),
      deadline_(find_deadline(config.train)),
      last_step_(seconds_now()),
      last_save_(last_step_),
      save_seconds_(save_seconds.value_or(static_cast<double>(checkpoint_bytes) /
                                          kAssumedSaveBytesPerSecond)),
      must_time_a_save_(deadline_ && !save_seconds && save_seconds_ >= kWorthTimingSeconds) {}

void Pacing::time_step() {
  const double now = seconds_now();
  const double taken = now - std::exchange(last_step_, now);
  // A save with little room holds a step up. That is no time of training, or such saves could
  // follow each other with none in between.
  const double held_up = is_saving_ ? std::clamp(taken - longest_step_, 0.0, save_seconds_) : 0;
  last_save_ += held_up;
  longest_step_ = std::max(longest_step_, taken - held_up);
}

Pacing::Decision Pacing::after_step(int64_t step) {
  time_step();
  const double now = last_step_;
  // One more step and a save after any that is under way must fit, with half as much again to
  // spare.
  const double needed =
      (1.5 * (longest_step_ + ((is_saving_ ? 2 : 1) * save_seconds_))) + kExitSeconds;
  const checkpoint::CheckpointConfig::Interval every =
      saving_.every.value_or(checkpoint::CheckpointConfig::Interval{});

  const auto flag = [](bool raised) { return raised ? 1.0 : 0.0; };
  const auto caught = signals_ != nullptr ? signals_->caught() : std::nullopt;
  std::array flags{flag(caught.has_value()), flag(deadline_ && now + needed >= *deadline_),
                   flag(every.seconds > 0 && now - last_save_ >= every.seconds),
                   flag(must_time_a_save_)};
  world_.all_reduce(flags, Reduction::kMax);
  const auto [signalled, out_of_time, overdue, untimed] = flags;

  Decision decision;
  if (overdue > 0 || untimed > 0) decision.save = Save::kIfRoom;
  if (every.steps > 0 ? is_due_by_count(step) : overdue > 0) decision.save = Save::kYes;
  if (out_of_time > 0) decision.interruption = "the time limit";
  if (signalled > 0) decision.interruption = caught.value_or("a signal to another rank");
  return decision;
}

bool Pacing::is_due_by_count(int64_t step) const {
  return saving_.every && saving_.every->steps > 0 && step % saving_.every->steps == 0;
}

void Pacing::began_save() {
  is_saving_ = true;
  must_time_a_save_ = false;
  last_step_ = last_save_ = seconds_now();
}

void Pacing::saved(std::optional<double> seconds) {
  if (!is_saving_) began_save();
  is_saving_ = false;
  save_seconds_ = seconds.value_or(save_seconds_);
  last_step_ = seconds_now();
}

}  // namespace sluice::train
