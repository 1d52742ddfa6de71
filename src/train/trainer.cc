#include "src/train/trainer.h"

#include <utility>

#include "sluice/core/log.h"
#include "src/checkpoint/directory.h"
#include "src/model/model.h"
#include "src/train/fingerprint.h"
#include "src/train/plan_report.h"
#include "src/train/run.h"

namespace sluice {

namespace fs = std::filesystem;

struct Trainer::Start {
  ResumePoint point;
  RunRecord earlier;  // the checkpoint's
  Json fingerprint;

  int64_t steps_done() const { return point.checkpoint ? point.checkpoint->manifest().step : 0; }
};

Trainer::Trainer(World& world, Config config, RewardFunction reward)
    : world_(world), config_(std::move(config)), reward_(std::move(reward)) {}

Trainer::~Trainer() = default;

Ending Trainer::train(StopSignals* signals) {
  world_.require_same(to_text(config_.to_json(), 1), "the config");
  std::optional<Start> start = prepare();
  if (!start) {
    log::info("The run in ", config_.output, " has finished already");
    return Ending::kDone;
  }
  if (signals != nullptr) signals->catch_all();
  ready_->announce(start->steps_done());

  worker_ = std::make_unique<Worker>(*ready_);
  run_ = std::make_unique<Run>(*worker_, output_.get(), reward_);
  worker_->load(start->point.checkpoint, Worker::Parts::kAll);
  // Only now have all of the model's weights been seen.
  worker_->identify_base();
  start->fingerprint["model.path"] = world_.on_first_rank([&] { return model_identity(*ready_); });
  if (start->point.checkpoint) worker_->on_first_rank([&] { require_resumable(*start); });

  run_->begin(std::move(start->point), std::move(start->fingerprint));
  begun_ = true;
  return run_->train(signals);
}

std::optional<Trainer::Start> Trainer::prepare() {
  // With no notes it minds only silence: a download or a large corpus may take any time.
  const Watchdog watchdog(world_, std::chrono::duration<double>(config_.train.timeout));
  const Json summary = Json::parse(world_.on_first_rank([&] { return to_text(open_output()); }));
  const bool was_finished = summary.value("status", Json()) == name_of(Status::kFinished);
  const std::vector<fs::path> checkpoints = list_on_first_rank(world_, [&] {
    const std::vector<fs::path> own = CheckpointDirectory(config_.output).paths();
    std::vector<fs::path> listed = list_resume_points(config_);
    const bool is_other = own.empty()
                              ? was_finished && !listed.empty() &&
                                    OutputFolder::last_setting(config_, "checkpoint.resume") !=
                                        config_.checkpoint.resume.from
                              : !is_same_place(listed.at(0), own[0]);
    if (is_other) refuse_to_go_back(config_);
    return listed;
  });

  Start start;
  const auto find_checkpoint = [&] {
    start.point = first_whole(world_, checkpoints);
    if (!start.point.checkpoint) return;
    world_.together([&] { start.earlier = RunRecord::of(*start.point.checkpoint); });
  };
  // Verifying a checkpoint takes long, and a finished run may have no need of it.
  if (!was_finished) find_checkpoint();
  const Json earlier =
      was_finished ? summary.value("fingerprint", Json()) : start.earlier.fingerprint;
  if (earlier.is_object()) keep_automatic_settings(config_, earlier);
  ready_ = std::make_unique<Preparation>(world_, config_);
  ready_->build_model();
  if (was_finished && has_finished(summary)) return std::nullopt;
  if (was_finished) find_checkpoint();

  std::optional<BatchSplit> split;
  if (start.earlier.hardware == hardware_of(*ready_)) {
    split = {.micro_batch = start.earlier.micro_batch, .sweep = narrow<int>(start.earlier.sweep)};
  }
  ready_->choose_plan(split);
  ready_->open_data();
  start.fingerprint = fingerprint_of(*ready_);
  world_.on_first_rank([&] {
    if (start.point.checkpoint) require_resumable(start);
    output_->clear_leftovers();
    require_disk_space(config_, ready_->source, ready_->layout(), ready_->plan, ready_->machine,
                       start.steps_done(), ready_->total_steps);
    return "";
  });
  return start;
}

void Trainer::require_resumable(const Start& start) const {
  const fs::path& folder = start.point.checkpoint->folder();
  const Json& earlier = start.earlier.fingerprint;
  if (ready_->adapter) require_base_of(folder, *ready_->weights);
  require_same_run(earlier, start.fingerprint, config_, str(folder));
  ready_->state_at(start.point.checkpoint);  // refuses tensors that are not this model's

  std::vector<std::string> changed = changed_keys(earlier, start.fingerprint);
  // The same command goes on with its own run. With other settings it is meant as a second try.
  const std::optional<std::string>& from = config_.checkpoint.resume.from;
  if (from && is_in_output(*from, config_) && !is_same_place(*from, folder) && !changed.empty()) {
    refuse_to_go_back(config_);
  }
  // A run may be cut short to where it is, but else no change can take effect without a step.
  std::erase_if(changed,
                [](const auto& key) { return key == "train.steps" || key == "train.epochs"; });
  const int64_t steps_left = ready_->total_steps - start.steps_done();
  if (steps_left < 0 || (steps_left == 0 && (!changed.empty() || !is_in_output(folder, config_)))) {
    throw InputError(
        str(folder), " is of step ", start.steps_done(), ", and this run ends at step ",
        ready_->total_steps, ", so it would train nothing. Raise train.steps or ",
        "train.epochs, which count the earlier steps too. To start a new run from its ",
        "weights, give it as model.path; `sluice export` writes them as they are");
  }
}

// Returns the summary of the output's last job, which is empty if there is none.
Json Trainer::open_output() {
  config_.require_utf8();
  output_ = std::make_unique<OutputFolder>(config_);
  if (output_->used() && !config_.checkpoint.resume.allowed) {
    throw InputError("checkpoint.resume is false, but ", output_->path(),
                     " holds a run already. Name another output, or remove that one");
  }
  Json summary = output_->summary();
  const Json status = summary.value("status", Json());
  const std::optional<std::string> saved =
      status == name_of(Status::kStopped) ? to_text(summary["step"]) : output_->last_saved_step();
  if (saved && status != name_of(Status::kFinished) &&
      CheckpointDirectory(config_.output).steps().empty()) {
    throw InputError(
        "the run in ", output_->path(),
        status == name_of(Status::kStopped) ? " stopped after step " : " had saved step ", *saved,
        ", but its checkpoints are gone. Restore them, or name another output");
  }
  return summary;
}

// Whether the output holds this very run, with all that it should leave. A finished run that needs
// more, an export or further steps, goes on from its last checkpoint like any other.
bool Trainer::has_finished(const Json& summary) {
  ready_->open_data();
  ready_->identify_base(std::nullopt);
  const Json earlier = summary.value("fingerprint", Json::object());
  const Json now = fingerprint_of(*ready_);
  const auto decide = [&]() -> std::string {
    require_same_run(earlier, now, config_, str(output_->path()));
    const Json dtype = summary.value("exported", Json());
    const bool current =
        (config_.exported.dtype ? dtype == name_of(*config_.exported.dtype) : !dtype.is_null()) &&
        summary.value("exported_as", Json("model")) ==
            name_of(export_kind(ready_->source, config_));
    const bool exported =
        !config_.exported.at_end || (current && !StagedFolder::is_vacant(output_->model()));
    if (exported && changed_keys(earlier, now).empty()) return "finished";
    if (!CheckpointDirectory(config_.output).steps().empty()) return "";
    throw InputError("the run in ", output_->path(), " has finished, and kept no checkpoint to ",
                     exported ? "go on" : "export", " from. Name another output");
  };
  return !world_.on_first_rank(decide).empty();
}

void Trainer::evaluate() {
  world_.together([&] {
    if (config_.data.eval.given()) return;
    throw InputError("data.eval is not set; expected files, or a share of data.train such as 0.02");
  });
  if (config_.data.eval.held_out == 0) {  // then data.train is not needed, and need not exist
    const bool lm = config_.objective.type == ObjectiveType::kLm;
    config_.data.train = lm ? std::vector<std::string>{"random"} : config_.data.eval.paths;
  }
  const ResumePoint point = find_evaluated();
  ready_ = std::make_unique<Preparation>(world_, config_, point.checkpoint);
  ready_->build_model();
  ready_->choose_plan();
  ready_->open_data();
  log::info("Evaluating ",
            point.checkpoint ? point.checkpoint->folder().string() : ready_->describe_weights(),
            " on ", format_count(ready_->corpus.eval->counts().rows), " rows");

  worker_ = std::make_unique<Worker>(*ready_);
  const std::unique_ptr<Algorithm> method = Algorithm::make(*worker_, reward_);
  worker_->load(point.checkpoint, Worker::Parts::kWeights);
  method->prepare({point.checkpoint});
  const Metrics figures = method->evaluate(nullptr).value();
  DivergenceGuard(*worker_).require_finite(figures);
  log::info(describe_figures(figures, 6));
}

ResumePoint Trainer::find_evaluated() {
  const std::string given = config_.model.path.value_or("");
  const std::string began_with = world_.on_first_rank(
      [&] { return OutputFolder::last_setting(config_, "model.path").value_or(given); });
  const std::vector<fs::path> checkpoints = list_on_first_rank(world_, [&] {
    std::vector<fs::path> listed = list_resume_points(config_);
    const std::optional<std::string>& from = config_.checkpoint.resume.from;
    if (from && is_in_output(*from, config_)) listed = {require_checkpoint(*from)};
    if (listed.empty() || given == began_with) return listed;
    std::vector<fs::path> named = find_checkpoints(given);
    if (!named.empty() && is_in_output(named[0], config_)) return named;
    return is_runs_own_model(listed[0]) ? listed : std::vector<fs::path>();
  });
  ResumePoint point = first_whole(world_, checkpoints);
  if (!point.checkpoint) return point;
  world_.together([&] {
    keep_automatic_settings(config_, RunRecord::of(*point.checkpoint).fingerprint);
    // The run's own start is still the base of its adapters, and its reference.
    const std::optional<fs::path> named = find_checkpoint(given);
    if (named && is_in_output(*named, config_)) config_.model.path = began_with;
  });
  return point;
}

// Whether model.path is the one that the checkpoint's run began with, and has only moved. A bare
// config has no weights to evaluate.
bool Trainer::is_runs_own_model(const fs::path& checkpoint) const {
  const ModelSource source = ModelSource::locate(config_.model, HubFiles::kAll);
  if (source.is_random()) return true;
  const Model model(read_architecture(source.config_json), {.sequence_length = 1});
  const std::string identity = model_identity(read_json_object(source.config_json),
                                              source.open(model.layout, config_.train.seed));
  return same_identity(RunRecord::of(Checkpoint(checkpoint)).fingerprint["model.path"], identity);
}

}  // namespace sluice
