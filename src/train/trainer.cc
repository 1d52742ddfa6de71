#include "src/train/trainer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/host.h"
#include "sluice/core/log.h"
#include "src/checkpoint/writer.h"
#include "src/generate/generator.h"
#include "src/objectives/dpo.h"
#include "src/objectives/grpo.h"
#include "src/objectives/kto.h"
#include "src/objectives/next_token.h"
#include "src/optim/learning_rate.h"
#include "src/plan/step_time.h"
#include "src/runtime/first_rank.h"
#include "src/runtime/flops.h"
#include "src/runtime/libtorch.h"

namespace sluice::train {

std::unique_ptr<objectives::Algorithm> make_algorithm(runtime::ModelRunner& runner,
                                                      const Workload& work,
                                                      const objectives::Judge& reward) {
  const objectives::ObjectiveConfig& objective = work.config.objective;
  if (objective.type == objectives::ObjectiveType::kLm)
    return objectives::make_next_token(runner, work.data);
  if (objective.loss() == objectives::Loss::kKto)
    return objectives::make_kto(runner, work.data, objective);
  if (objective.type == objectives::ObjectiveType::kDpo)
    return objectives::make_dpo(runner, work.data, objective);
  const config::Config& config = work.config;
  return objectives::make_grpo(
      runner, work.data, objective,
      {.prompting = generate::tokenize_for(runner.world(), work.model, config.data, Json::array(),
                                           /*as_chat=*/true),
       .reward = reward,
       .total_steps = work.total_steps,
       .has_dropout = config.model.dropout > 0 || config.lora.dropout > 0});
}

Trainer::Trainer(const Setup& setup, runtime::ModelRunner& runner, OutputFolder* output,
                 const objectives::Judge& reward)
    : setup_(setup),
      runner_(runner),
      config_(setup.config),
      output_(output),
      algorithm_(make_algorithm(runner, setup, reward)),
      guard_(runner, config_.objective.type),
      evaluator_(setup, runner, *algorithm_),
      saving_(runner, config_, output, guard_, evaluator_.best(),
              {[this] { return record().to_json(); },
               std::bind_front(&Trainer::add_to_checkpoint, this)}) {
  const Device& device = runner.runtime().device();
  runner.world().together([&] {
    peak_flops_ = runner.world().size() * runtime::peak_flops(device, setup.layout().precision);
    runtime::reset_peak_tensor_bytes(device);
    if (config_.memory.device_budget) {  // else the GPU's own size is the cap
      tensor_cap_ = runtime::cap_tensor_bytes(
          device, setup.machine.budgets[Tier::kDevice] - store().storage().bytes()[Tier::kDevice]);
    }
  });
}

Trainer::~Trainer() { runner_.runtime().set_last_action(nullptr); }

void Trainer::begin(std::shared_ptr<const checkpoint::Checkpoint> checkpoint, Json fingerprint) {
  fingerprint_ = std::move(fingerprint);
  resumed_from_ = std::move(checkpoint);
  if (resumed_from_) restore(*resumed_from_);
  runtime::on_first_rank(runner_.world(),
                         [&] { output_->begin(config_.to_json(), setup_.data.dropped); });
  runner_.checkpointer().set_aside_damaged(config_.output);
  runtime::on_first_rank(runner_.world(), [&] { open_metrics(); });
  owes_evaluation_ =
      runtime::on_first_rank(runner_.world(), [&] { return metrics_->ends_unevaluated(); }) &&
      evaluator_.is_due(step_);
  evaluator_.resume(metrics_.get());
  owes_evaluation_ |= evaluator_.lacks_baseline();
  runner_.world().require_same(OutputFolder::holder(config_.output),
                               "the output folder, which all nodes must share,");
  runner_.runtime().set_last_action([this](const std::string& why) { record_failure(why); });
}

void Trainer::restore(const checkpoint::Checkpoint& checkpoint) {
  log::info("Resuming from ", checkpoint.folder().string());
  const RunRecord record = RunRecord::of(checkpoint);
  guard_.resume(record);
  step_ = checkpoint.manifest().step;
  saving_.resume(checkpoint, record.hardware == hardware() ? record.save_seconds : std::nullopt);
  position_ = record.position(config_, setup_.data.sampler);
}

void Trainer::open_metrics() {
  const std::filesystem::path path = output_->metrics();
  if (!saving_.has_saved_in_output() && std::filesystem::exists(path) &&
      !std::filesystem::is_empty(path)) {
    log::warning("the last job in ", output_->path(), " saved no checkpoint, so its steps are ",
                 "taken again. Its metrics are now ", set_aside(path, "earlier"));
  }
  metrics_ = std::make_unique<MetricsLog>(path, step_, setup_.total_steps);
  tracking_.emplace(config_.track, output_->path(), step_);

  // What the last step's rate would have been under today's settings.
  const std::optional<double> last = metrics_->last_lr();
  const int64_t updates = store().updates();
  if (!last || updates == 0 || step_ >= setup_.total_steps) return;
  const double now =
      optim::learning_rate(config_.schedule, config_.optimizer.lr, updates - 1, setup_.total_steps);
  if (now > 1.1 * *last && !guard_.is_skipping()) {
    log::warning("with these settings the learning rate jumps from ", *last, " to ", current_lr(),
                 ", since the schedule spans all ", format_count(setup_.total_steps), " steps");
  }
}

Ending Trainer::train(const StopSignals* signals) {
  Pacing pacing(runner_.world(), config_, signals,
                checkpoint::checkpoint_bytes(setup_.layout(), setup_.plan.mesh.shards),
                saving_.earlier_save_seconds());
  try {
    loop(pacing);
    return finish(pacing);
  } catch (const std::exception& error) {
    if (!runner_.world().is_shared(error)) {
      saving_.await_save();
      record_failure(error.what() + saving_.way_on());
      throw;
    }
    saving_.rescue(step_, pacing);
    const std::string message = error.what() + saving_.way_on();
    if (output_ != nullptr) record_failure(message);
    runner_.world().together([&] { throw Error(message); });
    throw;
  }
}

void Trainer::loop(Pacing& pacing) {
  const int64_t last =
      std::min(setup_.total_steps, config_.train.stop_after.value_or(setup_.total_steps));
  const int64_t last_traced = std::min(last, step_ + config_.train.trace_steps);
  const bool has_resumed = resumed_from_ != nullptr;
  prepare_algorithm(pacing);
  // It keeps no progress, so if it could be stopped again, the run might never get past it.
  if (owes_evaluation_ && !interruption_) evaluate(pacing, /*may_stop=*/!has_resumed);
  std::optional<engine::Trace> trace;
  if (last_traced > step_)
    trace.emplace(store().timeline(), setup_.layout(), runner_.world().rank());

  step_began_ = seconds_now();
  while (step_ < last && !interruption_ && !evaluator_.is_out_of_patience()) {
    take_step(pacing);
    if (step_ == last_traced) {
      store().drain();
      saving_.finish(pacing);
      saving_.follow_output();
      trace->save(std::filesystem::path(config_.output) / "trace");
      trace.reset();
    }
    // An evaluation may take long or fail, so the step's save comes first. A run that is to end
    // with no checkpoint may have no room for one, and so cannot stop any more.
    if (ends_unsaved()) {
      saving_.finish(pacing);
      if (config_.exported.which == config::ExportedStep::kLast) export_once();
    } else if (step_ == last) {
      saving_.save(step_, pacing);
    } else {
      save_and_decide(pacing);
    }
    if (evaluator_.is_due(step_) && !interruption_) evaluate(pacing, /*may_stop=*/!ends_unsaved());
  }
  if (metrics_) metrics_->end_steps();
}

bool Trainer::ends_unsaved() const {
  return step_ == setup_.total_steps && !config_.checkpoint.at_end;
}

bool Trainer::ends_early() const {
  return step_ < setup_.total_steps && evaluator_.is_out_of_patience();
}

void Trainer::save_and_decide(Pacing& pacing) {
  const double began = seconds_now();
  pacing.time_step();
  saving_.finish_if_written(pacing);
  const Pacing::Decision decision = pacing.after_step(step_);
  saving_.save_if_due(step_, pacing, decision.save);
  interruption_ = confirmed(decision.interruption, pacing);
  step_began_ += seconds_now() - began;
}

// Once a save has ended and been timed, there may be more time left than it seemed.
std::optional<std::string> Trainer::confirmed(std::optional<std::string> interruption,
                                              Pacing& pacing) {
  return interruption && saving_.finish(pacing) ? pacing.after_step(step_).interruption
                                                : std::move(interruption);
}

Ending Trainer::finish(Pacing& pacing) {
  const bool finished = (step_ >= setup_.total_steps || ends_early()) && !interruption_;
  if (finished && ends_early()) {
    log::info("Ending after step ", step_.load(), ", since the last ", *config_.train.patience,
              " evaluation(s) were no better than step ", evaluator_.best().step().value_or(0),
              "'s");
  }
  saving_.finish(pacing);
  if (!finished || config_.checkpoint.at_end) saving_.save(step_, pacing);
  saving_.prune();
  if (finished) export_once();
  conclude(finished ? Status::kFinished : Status::kStopped);
  if (!finished) {
    log::info("Stopped after step ", step_.load(), " for ",
              interruption_.value_or("train.stop_after"), ". Run it again",
              interruption_ ? "" : " without that", " to go on");
  }
  return interruption_ ? Ending::kInterrupted : Ending::kDone;
}

objectives::StopCheck Trainer::stop_check(Pacing& pacing) {
  return [this, &pacing] {
    interruption_ = confirmed(pacing.after_step(step_).interruption, pacing);
    return interruption_.has_value();
  };
}

void Trainer::prepare_algorithm(Pacing& pacing) {
  std::shared_ptr<const checkpoint::Checkpoint> checkpoint = std::move(resumed_from_);
  const int64_t steps_left = setup_.total_steps - step_;
  if (steps_left <= 0 && !owes_evaluation_) return;
  const int64_t batches =
      steps_left > 0 ? ceil_div(position_ + steps_left, config_.objective.updates_per_rollout) : 0;
  algorithm_->prepare(
      {std::move(checkpoint), batches, config_.output, /*may_write=*/true, stop_check(pacing)});
}

double Trainer::current_lr() const {
  return optim::learning_rate(config_.schedule, config_.optimizer.lr, store().updates(),
                              setup_.total_steps);
}

void Trainer::take_step(const Pacing& pacing) {
  runner_.runtime().note(step_ + 1, "training");
  const double lr = current_lr();
  const float loss_scale = runner_.loss_scale();
  const int64_t repeats = config_.objective.updates_per_rollout;
  const objectives::Algorithm::Outcome outcome = algorithm_->step(
      {.batch = position_ / repeats,
       .repeat = position_ % repeats,
       .lr = lr,
       .dropout = RandomKey(config_.train.seed).with("dropout").with(step_.load())});
  ++step_;
  ++position_;
  if (outcome.result.applied) saving_.note_update();
  // Its save will have to wait for the last one. So its line can vouch that that one is published.
  if (pacing.is_due_by_count(step_)) saving_.await_save();
  log_step(outcome, lr, loss_scale);
  guard_.after_step(step_, outcome, loss_scale);
  mix_reference_if_due();
}

void Trainer::log_step(const objectives::Algorithm::Outcome& outcome, double lr, float loss_scale) {
  const auto& [batch, result, of_objective, completions] = outcome;
  objectives::Metrics metrics = of_objective;
  if (const std::optional<nn::RouterStatistics> routing = runner_.routing()) {
    metrics[0].second += setup_.model.options.router_loss * routing->loss;
    metrics.insert(metrics.end(), {{"router_loss", routing->loss},
                                   {"max_expert_load", routing->max_load},
                                   {"idle_experts", routing->idle}});
  }
  const double now = seconds_now();
  const double seconds = now - std::exchange(step_began_, now);
  // A peak that was measured on a busy machine is too low, which a faster step shows.
  peak_flops_ = std::max(peak_flops_, batch.flops / seconds);
  if (metrics_) {
    const data::Corpus& corpus = setup_.data.corpus;
    std::vector<std::pair<std::string, int64_t>> source_tokens;
    if (!corpus.train_names.empty()) {
      const int64_t taken = (position_ - 1) / config_.objective.updates_per_rollout;
      for (const int64_t tokens : setup_.data.source_tokens(taken, config_.objective.record_use()))
        source_tokens.emplace_back(corpus.train_names[source_tokens.size()], tokens);
    }
    metrics_->completions(step_, completions);
    metrics_->step({.step = step_,
                    .epoch = static_cast<double>(position_) /
                             static_cast<double>(steps_per_epoch(config_, *corpus.train)),
                    .objective = metrics,
                    .grad_norm = result.grad_norm,
                    .lr = lr,
                    .loss_scale = loss_scale,
                    .skipped = !result.applied,
                    .tokens = batch.tokens,
                    .trained_tokens = batch.trained_tokens,
                    .source_tokens = source_tokens,
                    .seconds = seconds,
                    .mfu = batch.flops / seconds / peak_flops_,
                    .collective_bytes = result.collective_bytes,
                    .stalls = result.stalls});
  }
}

void Trainer::mix_reference_if_due() {
  const objectives::ObjectiveConfig& objective = config_.objective;
  if (objective.mixup_alpha == 0) return;
  const bool due = objective.mixup_every
                       ? step_ % *objective.mixup_every == 0
                       : position_ % steps_per_epoch(config_, *setup_.data.corpus.train) == 0;
  if (!due) return;
  runner_.note("mixing the reference model");
  store().shards().mix_shadow(objective.mixup_alpha);
}

void Trainer::evaluate(Pacing& pacing, bool may_stop) {
  store().drain();  // the pending update belongs to the next step's time
  const double began = seconds_now();
  const auto accept = [&](const objectives::Metrics& metrics) {
    if (step_ == setup_.total_steps) guard_.require_finite(metrics);
  };
  const bool is_best =
      evaluator_.evaluate(step_, metrics_.get(), may_stop ? stop_check(pacing) : nullptr, accept);
  // model.path has the weights of step 0, and memory those of a last step that is not saved.
  if (is_best && step_ > 0 && !ends_unsaved()) saving_.save_best(step_, pacing);
  step_began_ += seconds_now() - began;
}

RunRecord Trainer::record() const {
  const int64_t per_epoch = setup_.data.sampler.steps_per_epoch();
  const int64_t batches = position_ / config_.objective.updates_per_rollout;
  RunRecord record;
  guard_.record_in(record);
  record.epoch = batches / per_epoch;
  record.row = batches % per_epoch * config_.rows_per_batch();
  record.repeat = position_ % config_.objective.updates_per_rollout;
  record.has_reference = setup_.layout().shadow == plan::ShadowWeights::kMixed;
  record.precision = setup_.layout().precision;
  const plan::BatchSplit& split = setup_.plan.split;
  record.micro_batch = split.micro_batch;
  record.micro_tokens = split.micro_tokens;
  record.sweep = split.sweeps > 1 ? split.sweep : plan::kMaxSweep;  // later steps may be larger
  record.shard_ranks = setup_.plan.mesh.shards;
  record.hardware = hardware();
  record.fingerprint = fingerprint_;
  return record;
}

void Trainer::add_to_checkpoint(const std::filesystem::path& folder) const {
  metrics_->sync();  // a resume relies on the lines up to its checkpoint
  const runtime::LoadedModel& model = setup_.model;
  write_files(folder, model.files(model.layout().precision));
  if (const std::optional<checkpoint::AdapterConfig> adapter =
          model.adapter(runner_.base_digest())) {
    adapter->write_to(folder);
  } else {
    model.other_parts.add_to_checkpoint(folder, [this] { runner_.note("saving a checkpoint"); });
  }
  runner_.add_to_checkpoint(folder);
  algorithm_->save_to(folder);
}

void Trainer::export_once() {
  guard_.require_sound_ending(step_);
  if (exported_ || !config_.exported.at_end) return;
  saving_.follow_output();
  const std::filesystem::path folder = std::filesystem::path(config_.output) / "model";
  const DType dtype = config_.exported.dtype.value_or(setup_.layout().precision);
  exported_step_ =
      config_.exported.which == config::ExportedStep::kBest ? load_best() : step_.load();
  runtime::export_model(runner_, export_kind(setup_.model.source, config_), dtype, folder);
  exported_ = dtype;
  log::info("Saved the model to ", folder.string(),
            exported_step_ != step_ ? str(", as it was at step ", exported_step_) : "");
}

int64_t Trainer::load_best() {
  const checkpoint::CheckpointDirectory directory(config_.output);
  const int64_t best = evaluator_.best().step().value_or(step_);
  if (best == step_) return best;
  saving_.stop_saving();
  if (best == 0) {
    log::warning("no step has done better on data.eval than the model that the run began with, so ",
                 "that is exported. Try a lower optimizer.lr, or evaluate more often");
    runner_.load_initial();
    return best;
  }
  const std::vector<std::filesystem::path> kept{directory.path(best)};
  runtime::on_first_rank(runner_.world(), [&] {
    if (std::filesystem::exists(kept[0])) return;
    throw Error("step ", best, " has done best, but ", kept[0], " is gone. Restore it, or run ",
                "again with export.which=last");
  });
  runner_.load_weights(runtime::first_whole(runner_.world(), kept).checkpoint);
  return best;
}

Json Trainer::summarize(Status status) const {
  const Device& device = runner_.runtime().device();
  const engine::Storage& storage = store().storage();
  plan::TierBytes peaks = storage.bytes();  // the same on all ranks
  std::array measured{static_cast<double>(runtime::peak_tensor_bytes(device)),
                      static_cast<double>(peak_resident_bytes())};
  if (status != Status::kFailed) runner_.world().all_reduce(measured, Reduction::kMax);
  peaks[Tier::kDevice] += static_cast<int64_t>(measured[0]);

  const SwapStore* disk = storage.swap_store();
  return {{"status", name_of(status)},
          {"step", step_.load()},
          {"plan", plan::describe(setup_.plan, setup_.layout())},
          {"implementation", name_of(setup_.model.source.implementation)},
          {"ranks", runner_.world().size()},
          {"device", name_of(device.kind())},
          {"device_name", device.name()},
          {"collectives", device.kind() == DeviceKind::kCuda ? "nccl" : "mpi"},
          {"io", disk != nullptr ? Json(name_of(disk->method())) : Json()},
          {"parameters", setup_.layout().count_parameters()},
          {"trained_parameters", setup_.layout().count_trained_parameters()},
          {"predicted_bytes", plan::predict_bytes(setup_.layout(), setup_.plan).to_json()},
          {"predicted_step_seconds",
           plan::predict_step_time(setup_.layout(), setup_.plan, setup_.machine).seconds},
          {"peak_bytes", peaks.to_json()},
          {"peak_resident_bytes", static_cast<int64_t>(measured[1])}};
}

void Trainer::conclude(Status status) {
  store().drain();
  saving_.follow_output();
  Json summary = summarize(status);
  summary["exported"] = exported_ ? Json(name_of(*exported_)) : Json();
  if (exported_) summary["exported_as"] = name_of(export_kind(setup_.model.source, config_));
  if (exported_) summary["exported_step"] = exported_step_;
  if (const std::optional<int64_t> best = evaluator_.best().step()) summary["best_step"] = *best;
  if (status == Status::kFinished) summary["which"] = name_of(config_.exported.which);
  summary["out_of_patience"] = ends_early();
  summary["fingerprint"] = fingerprint_;
  runtime::on_first_rank(runner_.world(), [&] {
    metrics_->sync();
    OutputFolder::write_summary(config_.output, 0, summary);
  });
}

void Trainer::record_failure(const std::string& message) {
  try {
    Json summary = summarize(Status::kFailed);
    summary["error"] = message;
    OutputFolder::write_summary(config_.output, runner_.world().rank(), summary);
  } catch (const std::exception& second) {
    log::warning("the summary could not be written either: ", second.what());
  }
}

}  // namespace sluice::train
