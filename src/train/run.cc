#include "src/train/run.h"

#include <algorithm>
#include <utility>

#include "sluice/core/log.h"
#include "src/checkpoint/writer.h"
#include "src/optim/learning_rate.h"
#include "src/train/data_use.h"
#include "src/train/saving.h"
#include "src/train/trace.h"

namespace sluice {

Run::Run(Worker& worker, OutputFolder* output, const RewardFunction& reward)
    : worker_(worker),
      ready_(worker.ready),
      config_(ready_.config),
      output_(output),
      method_(Algorithm::make(worker, reward)),
      guard_(worker),
      checkpointer_(worker, output, *method_, guard_, [this] {
        metrics_->sync();  // a resume relies on the lines up to its checkpoint
        return record();
      }) {
  const SamplesConfig& samples = config_.samples;
  if (samples.prompts.empty()) return;
  const Prompting prompting =
      ready_.tokenize(samples.prompts, !samples.raw && ready_.has_chat_template());
  ready_.world.together([&] {
    require_room_to_complete(prompting.prompts, ready_.layout().sequence_length,
                             "data.sequence_length");
  });
  sample_prompts_ = prompting.prompts;
  sample_generator_.emplace(worker, samples.sampling, prompting);
}

Run::~Run() { worker_.watchdog().set_last_action(nullptr); }

void Run::begin(ResumePoint point, Json fingerprint) {
  fingerprint_ = std::move(fingerprint);
  resumed_from_ = std::move(point.checkpoint);
  if (resumed_from_) restore(*resumed_from_);
  worker_.on_first_rank([&] {
    output_->begin(config_.to_json(), ready_.dropped);
    for (const std::filesystem::path& folder : point.damaged) {
      if (is_in_output(folder, config_)) set_aside(folder, "damaged");
    }
    open_metrics();
  });
  owes_evaluation_ =
      worker_.first_rank_finds([&] { return metrics_->ends_unevaluated(); }) && is_evaluation_due();
  ready_.world.require_same(OutputFolder::holder(config_.output),
                            "the output folder, which all nodes must share,");
  worker_.watchdog().set_last_action([this](const std::string& why) { record_failure(why); });
}

void Run::restore(const Checkpoint& checkpoint) {
  log::info("Resuming from ", checkpoint.folder().string());
  const RunRecord record = RunRecord::of(checkpoint);
  ready_.world.together([&] { worker_.engine().scaler().load_state(record.scaler); });
  worker_.engine().set_updates(record.updates);
  guard_.resume(record);
  step_ = checkpoint.manifest().step;
  checkpointer_.resume(checkpoint, record);
  const int64_t batches = (record.epoch * ready_.sampler->steps_per_epoch()) +
                          ceil_div(record.row, config_.rows_per_batch());
  const int64_t repeats = config_.objective.updates_per_rollout;
  turns_ = (batches * repeats) + std::min(record.repeat, repeats);
}

void Run::open_metrics() {
  const std::filesystem::path path = output_->metrics();
  if (!checkpointer_.has_saved_in_output() && std::filesystem::exists(path) &&
      !std::filesystem::is_empty(path)) {
    log::warning("the last job in ", output_->path(), " saved no checkpoint, so its steps are ",
                 "taken again. Its metrics are now ", set_aside(path, "earlier"));
  }
  metrics_.emplace(path, step_, ready_.total_steps);

  // What the last step's rate would have been under today's settings.
  const std::optional<double> last = metrics_->last_lr();
  const int64_t updates = worker_.engine().updates();
  if (!last || updates == 0 || step_ >= ready_.total_steps) return;
  const double now =
      learning_rate(config_.schedule, config_.optimizer.lr, updates - 1, ready_.total_steps);
  if (now > 1.1 * *last && !guard_.is_skipping()) {
    log::warning("with these settings the learning rate jumps from ", *last, " to ", current_lr(),
                 ", since the schedule spans all ", format_count(ready_.total_steps), " steps");
  }
}

Ending Run::train(const StopSignals* signals) {
  Pacing pacing(ready_.world, config_, signals,
                checkpoint_bytes(ready_.layout(), ready_.plan.ranks),
                checkpointer_.earlier_save_seconds());
  try {
    loop(pacing);
    return finish(pacing);
  } catch (const std::exception& error) {
    if (!ready_.world.is_shared(error)) {
      record_failure(error.what() + checkpointer_.way_on());
      throw;
    }
    checkpointer_.rescue(step_, pacing);
    const std::string message = error.what() + checkpointer_.way_on();
    if (output_ != nullptr) record_failure(message);
    ready_.world.together([&] { throw Error(message); });
    throw;
  }
}

void Run::loop(Pacing& pacing) {
  const int64_t last =
      std::min(ready_.total_steps, config_.train.stop_after.value_or(ready_.total_steps));
  const int64_t last_traced = std::min(last, step_ + config_.train.trace_steps);
  prepare_method(pacing);
  // It keeps no progress, so if it could be stopped again, the run might never get past it.
  if (owes_evaluation_ && !interruption_) evaluate(nullptr);
  std::optional<Trace> trace;
  if (last_traced > step_)
    trace.emplace(worker_.engine().timeline(), ready_.layout(), ready_.world.rank());

  step_began_ = seconds_now();
  while (step_ < last && !interruption_) {
    take_step();
    mix_reference_if_due();
    if (step_ == last_traced) {
      worker_.engine().drain();
      checkpointer_.follow_output();
      trace->save(std::filesystem::path(config_.output) / "trace");
      trace.reset();
    }
    const Pacing::Decision decision = pacing.after_step(step_);
    if (step_ < last) interruption_ = decision.interruption;
    // An evaluation may take long or fail, so the step's work is made safe first. A run that is to
    // end with no checkpoint may have no room for one, and so cannot stop any more.
    const bool ends_unsaved = step_ == ready_.total_steps && !config_.checkpoint.at_end;
    if (ends_unsaved) {
      export_once();
    } else if (step_ == last) {
      checkpointer_.save(step_, pacing);
    } else if (const auto seconds = checkpointer_.save_if_due(step_, pacing, decision.save)) {
      step_began_ += *seconds;
      // Now that a save has been timed, there may be more time left than it seemed, or less.
      interruption_ = pacing.after_step(step_).interruption;
    }
    if (is_evaluation_due() && !interruption_)
      evaluate(ends_unsaved ? nullptr : stop_check(pacing));
  }
}

Ending Run::finish(Pacing& pacing) {
  const bool finished = step_ >= ready_.total_steps && !interruption_;
  if (!finished || config_.checkpoint.at_end) checkpointer_.save(step_, pacing);
  if (finished) export_once();
  conclude(finished ? Status::kFinished : Status::kStopped);
  if (!finished) {
    log::info("Stopped after step ", step_.load(), " for ",
              interruption_.value_or("train.stop_after"), ". Run it again",
              interruption_ ? "" : " without that", " to go on");
  }
  return interruption_ ? Ending::kInterrupted : Ending::kDone;
}

StopCheck Run::stop_check(Pacing& pacing) {
  return [this, &pacing] {
    interruption_ = pacing.after_step(step_).interruption;
    return interruption_.has_value();
  };
}

void Run::prepare_method(Pacing& pacing) {
  std::shared_ptr<const Checkpoint> checkpoint = std::move(resumed_from_);
  const int64_t steps_left = ready_.total_steps - step_;
  if (steps_left <= 0 && !owes_evaluation_) return;
  const int64_t batches =
      steps_left > 0 ? ceil_div(turns_ + steps_left, config_.objective.updates_per_rollout) : 0;
  method_->prepare({std::move(checkpoint), batches, /*may_write=*/true, stop_check(pacing)});
}

double Run::current_lr() const {
  return learning_rate(config_.schedule, config_.optimizer.lr, worker_.engine().updates(),
                       ready_.total_steps);
}

void Run::take_step() {
  Engine& engine = worker_.engine();
  worker_.note(step_ + 1, "training");
  const double lr = current_lr();
  const float loss_scale = engine.scaler().scale();
  const int64_t repeats = config_.objective.updates_per_rollout;
  const Algorithm::Outcome outcome =
      method_->step({.batch = turns_ / repeats,
                     .repeat = turns_ % repeats,
                     .lr = lr,
                     .dropout = RandomKey(config_.train.seed).with("dropout").with(step_.load())});
  const auto& [batch, result, figures] = outcome;
  ++step_;
  ++turns_;
  if (result.applied) checkpointer_.note_update();

  const double now = seconds_now();
  const double seconds = now - std::exchange(step_began_, now);
  // A peak that was measured on a busy machine is too low, which a faster step shows.
  worker_.peak_flops = std::max(worker_.peak_flops, batch.flops / seconds);
  if (metrics_) {
    metrics_->step({.step = step_,
                    .figures = figures,
                    .grad_norm = result.grad_norm,
                    .lr = lr,
                    .loss_scale = loss_scale,
                    .skipped = !result.applied,
                    .tokens = batch.tokens,
                    .trained_tokens = batch.trained_tokens,
                    .seconds = seconds,
                    .mfu = batch.flops / seconds / worker_.peak_flops,
                    .collective_bytes = result.collective_bytes,
                    .stalls = result.stalls});
  }
  guard_.after_step(step_, outcome, loss_scale);
}

void Run::mix_reference_if_due() {
  const ObjectiveConfig& objective = config_.objective;
  if (objective.mixup_alpha == 0) return;
  const bool due = objective.mixup_every
                       ? step_ % *objective.mixup_every == 0
                       : turns_ % steps_per_epoch(config_, *ready_.corpus.train) == 0;
  if (!due) return;
  worker_.note("mixing the reference model");
  worker_.engine().shards().mix_reference(objective.mixup_alpha);
}

bool Run::is_evaluation_due() const {
  if (!ready_.corpus.eval && !sample_generator_) return false;
  const std::optional<int64_t> every = config_.train.eval_every;
  return step_ == ready_.total_steps || (every && step_ % *every == 0);
}

// It logs all or nothing, since the log tells a resumed run whether it has been done.
void Run::evaluate(const StopCheck& should_stop) {
  worker_.engine().drain();  // the pending update belongs to the next step's time
  const double began = seconds_now();
  std::optional<Metrics> figures;
  if (ready_.corpus.eval) figures = method_->evaluate(should_stop);
  if (interruption_) return;
  if (figures && step_ == ready_.total_steps) guard_.require_finite(*figures);
  std::vector<Completion> completions;
  if (sample_generator_) {
    completions =
        sample_generator_->complete(sample_prompts_, RandomKey(config_.train.seed).with("samples"));
  }
  if (metrics_ && figures) metrics_->evaluation(step_, *figures);
  for (size_t i = 0; metrics_ && i < completions.size(); ++i) {
    metrics_->sample(step_, config_.samples.prompts[i],
                     sample_generator_->detokenizer().text(completions[i].tokens));
  }
  step_began_ += seconds_now() - began;
}

RunRecord Run::record() const {
  const int64_t per_epoch = ready_.sampler->steps_per_epoch();
  const int64_t batches = turns_ / config_.objective.updates_per_rollout;
  RunRecord record;
  guard_.record_in(record);
  record.updates = worker_.engine().updates();
  record.epoch = batches / per_epoch;
  record.row = batches % per_epoch * config_.rows_per_batch();
  record.repeat = turns_ % config_.objective.updates_per_rollout;
  record.has_reference = ready_.layout().shadow == ShadowWeights::kMixed;
  record.precision = ready_.layout().precision;
  record.micro_batch = ready_.plan.split.micro_batch;
  record.sweep = ready_.plan.split.sweep;
  record.hardware = hardware_of(ready_);
  record.scaler = worker_.engine().scaler().state();
  record.fingerprint = fingerprint_;
  return record;
}

void Run::export_once() {
  guard_.require_sound_ending(step_);
  if (exported_ || !config_.exported.at_end) return;
  checkpointer_.follow_output();
  const std::filesystem::path folder = std::filesystem::path(config_.output) / "model";
  const DType dtype = config_.exported.dtype.value_or(ready_.layout().precision);
  export_model(worker_, dtype, folder);
  exported_ = dtype;
  log::info("Saved the model to ", folder.string());
}

void Run::conclude(Status status) {
  worker_.engine().drain();
  checkpointer_.follow_output();
  Json summary = summarize(worker_, status, step_);
  summary["exported"] = exported_ ? Json(name_of(*exported_)) : Json();
  if (exported_) summary["exported_as"] = name_of(export_kind(ready_.source, config_));
  summary["fingerprint"] = fingerprint_;
  worker_.on_first_rank([&] {
    metrics_->sync();
    OutputFolder::write_summary(config_.output, 0, summary);
  });
}

void Run::record_failure(const std::string& message) {
  try {
    Json summary = summarize(worker_, Status::kFailed, step_);
    summary["error"] = message;
    OutputFolder::write_summary(config_.output, ready_.world.rank(), summary);
  } catch (const std::exception& second) {
    log::warning("the summary could not be written either: ", second.what());
  }
}

}  // namespace sluice
