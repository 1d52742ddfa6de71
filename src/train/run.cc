#include "sluice/train/run.h"

#include <algorithm>
#include <utility>

#include "sluice/checkpoint/shelf.h"
#include "sluice/checkpoint/writer.h"
#include "sluice/core/log.h"
#include "sluice/optim/learning_rate.h"
#include "sluice/train/data_use.h"
#include "sluice/train/saving.h"
#include "sluice/train/trace.h"

namespace sluice {
namespace {

constexpr int64_t kMaxSkipsInARow = 20;

// The tensor that holds `element` of the unit, or the unit itself.
std::string name_at(const UnitLayout& unit, std::optional<int64_t> element) {
  for (const NamedTensor& tensor : unit.tensors()) {
    if (element && *element < tensor.offset + tensor.elements()) return tensor.name;
  }
  return unit.name;
}

}  // namespace

Run::Run(Worker& worker, OutputFolder* output, Json fingerprint, const RewardFunction& reward)
    : worker_(worker),
      ready_(worker.ready),
      config_(ready_.config),
      output_(output),
      fingerprint_(std::move(fingerprint)),
      method_(Method::make(worker, reward)) {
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

void Run::begin(const ResumePoint& point) {
  const Shelf shelf(config_.output);
  if (point.checkpoint) {
    log::info("Resuming from ", point.checkpoint->folder().string());
    const RunRecord record = RunRecord::of(*point.checkpoint);
    ready_.world.together([&] { worker_.engine().scaler().load_state(record.scaler); });
    worker_.engine().set_updates(record.updates);
    step_ = point.checkpoint->manifest().step;
    if (point.checkpoint->folder() == shelf.path(step_)) saved_step_ = step_;
    skips_in_a_row_ = record.skips_in_a_row;
    const int64_t per_epoch = ready_.sampler->steps_per_epoch();
    const int64_t batches =
        (record.epoch * per_epoch) + ceil_div(record.row, config_.rows_per_batch());
    const int64_t repeats = config_.objective.updates_per_rollout;
    turns_ = (batches * repeats) + std::min(record.repeat, repeats);
  }
  worker_.load(point.checkpoint, Worker::Parts::kAll);
  resumed_from_ = point.checkpoint;

  worker_.on_first_rank([&] {
    output_->begin(config_.to_json());
    shelf.clear_partials();
    for (const std::filesystem::path& folder : point.damaged) set_aside(folder, "damaged");
    metrics_.emplace(output_->metrics(), step_, ready_.total_steps);
  });
  const bool unevaluated = metrics_ && metrics_->ends_unevaluated();
  owes_evaluation_ =
      !ready_.world.broadcast(unevaluated ? "yes" : "").empty() && is_evaluation_due();
  ready_.world.require_same(OutputFolder::holder(config_.output),
                            "the output folder, which all nodes must share,");
  worker_.watchdog().set_last_action([this](const std::string& why) { record_failure(why); });
}

Ending Run::train(const StopSignals* signals) {
  try {
    Pacing pacing(ready_.world, config_, signals,
                  checkpoint_bytes(ready_.layout(), ready_.plan.ranks));
    loop(pacing);
    return finish(pacing);
  } catch (const std::exception& error) {
    if (output_ != nullptr || !ready_.world.is_shared(error)) record_failure(error.what());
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
    } else if (decision.save || step_ == last) {
      save(pacing);
    }
    if (is_evaluation_due() && !interruption_)
      evaluate(ends_unsaved ? nullptr : stop_check(pacing));
  }
}

Ending Run::finish(Pacing& pacing) {
  const bool finished = step_ >= ready_.total_steps && !interruption_;
  if (!finished || config_.checkpoint.at_end) save(pacing);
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
  const int64_t steps_left = ready_.total_steps - step_;
  if (steps_left <= 0 && !owes_evaluation_) return;
  const int64_t batches =
      steps_left > 0 ? ceil_div(turns_ + steps_left, config_.objective.updates_per_rollout) : 0;
  method_->prepare(
      {std::exchange(resumed_from_, nullptr), batches, /*may_write=*/true, stop_check(pacing)});
}

void Run::take_step() {
  Engine& engine = worker_.engine();
  worker_.note(step_ + 1, "training");
  const double lr =
      learning_rate(config_.schedule, config_.optimizer.lr, engine.updates(), ready_.total_steps);
  const float loss_scale = engine.scaler().scale();
  const int64_t repeats = config_.objective.updates_per_rollout;
  const auto [batch, result, figures] =
      method_->step({.batch = turns_ / repeats,
                     .repeat = turns_ % repeats,
                     .lr = lr,
                     .dropout = RandomKey(config_.train.seed).with("dropout").with(step_.load())});
  ++step_;
  ++turns_;

  const double now = seconds_now();
  const double seconds = now - std::exchange(step_began_, now);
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
  if (result.applied) skips_in_a_row_ = 0;
  overflowing_ = result.non_finite_unit.has_value();
  if (overflowing_) on_non_finite(result, loss_scale);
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

// All ranks come here together, since they have reduced the same record.
void Run::on_non_finite(const StepResult& result, float loss_scale) {
  if (result.scale == ScaleOutcome::kSearching) return;  // as fp16 is meant to work
  const int unit = *result.non_finite_unit;
  const std::string finding =
      str("the gradient of ",
          name_at(ready_.layout().units[unit], worker_.engine().shards().find_non_finite(unit)),
          " is not finite at step ", step_.load());
  const std::string advice =
      saved_step_ ? str(". The last checkpoint is ", Shelf(config_.output).path(*saved_step_),
                        "; try a lower optimizer.lr")
                  : ". Check the model's weights, or try a lower optimizer.lr";
  ready_.world.together([&] {
    if (ready_.plan.overlap == Overlap::kBackward) {
      throw Error(finding, ", and under optimizer.overlap=backward a step cannot be skipped",
                  advice);
    }
    if (result.scale == ScaleOutcome::kAtFloor) {
      throw Error(finding, ", with the loss scale at its floor of ", loss_scale, advice,
                  " or bf16");
    }
    if (++skips_in_a_row_ >= kMaxSkipsInARow) {
      throw Error(finding, ", which makes ", skips_in_a_row_, " such steps in a row", advice);
    }
  });
  log::warning(finding, ", so the step is skipped");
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
  std::optional<Figures> figures;
  if (ready_.corpus.eval) figures = method_->evaluate(should_stop);
  if (interruption_) return;
  std::vector<Completion> completions;
  if (sample_generator_) {
    completions =
        sample_generator_->complete(sample_prompts_, RandomKey(config_.train.seed).with("samples"));
  }
  if (metrics_ && figures) metrics_->evaluation(step_, *figures);
  for (size_t i = 0; metrics_ && i < completions.size(); ++i) {
    metrics_->sample(step_, config_.samples.prompts[i],
                     sample_generator_->spellings().text(completions[i].tokens));
  }
  step_began_ += seconds_now() - began;
}

void Run::save(Pacing& pacing) {
  if (saved_step_ == step_) return;
  Engine& engine = worker_.engine();
  engine.drain();
  const double began = seconds_now();
  const int64_t per_epoch = ready_.sampler->steps_per_epoch();
  RunRecord record;
  record.updates = engine.updates();
  record.skips_in_a_row = skips_in_a_row_;
  const int64_t batches = turns_ / config_.objective.updates_per_rollout;
  record.epoch = batches / per_epoch;
  record.row = batches % per_epoch * config_.rows_per_batch();
  record.repeat = turns_ % config_.objective.updates_per_rollout;
  record.has_reference = ready_.layout().reference == ReferenceCopy::kMixed;
  record.precision = ready_.layout().precision;
  record.micro_batch = ready_.plan.split.micro_batch;
  record.sweep = ready_.plan.split.sweep;
  record.hardware = hardware_of(ready_);
  record.scaler = engine.scaler().state();
  record.fingerprint = fingerprint_;

  worker_.on_first_rank([&] { metrics_->sync(); });
  save_checkpoint(worker_, *method_, step_, record.to_json());
  saved_step_ = step_;
  const Shelf shelf(config_.output);
  // While steps are being skipped, the older checkpoints may be the only sound ones.
  if (!overflowing_) worker_.on_first_rank([&] { shelf.prune(config_.checkpoint); });

  const double seconds = seconds_now() - began;
  log::info("Saved ", shelf.path(step_).string(), " in ", format_fixed(seconds, 1), " s");
  pacing.saved(seconds);
  step_began_ += seconds;
}

void Run::export_once() {
  if (exported_ || !config_.exported.at_end) return;
  const std::filesystem::path folder = std::filesystem::path(config_.output) / "model";
  exported_ = config_.exported.dtype.value_or(ready_.layout().precision);
  export_model(worker_, *exported_, folder);
  log::info("Saved the model to ", folder.string());
}

void Run::conclude(Status status) {
  worker_.engine().drain();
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
