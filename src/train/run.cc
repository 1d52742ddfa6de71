#include "src/train/run.h"

#include <utility>

#include "sluice/core/log.h"
#include "src/checkpoint/staged_folder.h"
#include "src/runtime/first_rank.h"
#include "src/train/announce.h"
#include "src/train/disk_space.h"
#include "src/train/fingerprint.h"

namespace sluice::train {

namespace fs = std::filesystem;

struct Run::Start {
  runtime::ResumePoint point;
  RunRecord earlier;  // the checkpoint's
  Json fingerprint;

  int64_t steps_done() const { return point.checkpoint ? point.checkpoint->manifest().step : 0; }
};

Run::Run(World& world, config::Config config, objectives::Judge reward)
    : world_(world), config_(std::move(config)), reward_(std::move(reward)) {}

Run::~Run() = default;

Ending Run::train(StopSignals* signals) {
  world_.require_same(to_text(config_.to_json(), 1), "the config");
  std::optional<Start> start = prepare();
  if (!start) {
    log::info("The run in ", config_.output, " has finished already");
    runtime::on_first_rank(world_, [&] {  // a tracker that was down then gets the rest now
      const Tracking catching_up(config_.track, output_->path(),
                                 output_->summary().value("step", 0));
    });
    return Ending::kDone;
  }
  if (signals != nullptr) signals->catch_all();
  announce(*setup_, *device_, start->steps_done());

  runner_.emplace(world_, *device_, setup_->model, setup_->plan, runtime_settings(setup_->config));
  trainer_.emplace(*setup_, *runner_, output_.get(), reward_);
  std::shared_ptr<const checkpoint::Checkpoint>& checkpoint = start->point.checkpoint;
  checkpoint ? runner_->resume(start->point) : runner_->load_initial();
  // Only now have all of the model's weights been seen.
  const std::string& digest = runner_->base_digest();
  start->fingerprint["model.path"] =
      world_.on_first_rank([&] { return model_identity(setup_->model, digest); });
  if (checkpoint) runtime::on_first_rank(world_, [&] { require_resumable(*start); });

  trainer_->begin(std::move(checkpoint), std::move(start->fingerprint));
  begun_ = true;
  return trainer_->train(signals);
}

runtime::FoundModel Run::find_given_model() {
  runtime::FoundModel found = runtime::find_model(world_, model_request(config_));
  world_.together([&] { config_ = with_adapters_settings(config_, found.source); });
  return found;
}

std::optional<Run::Start> Run::prepare() {
  // With no notes it minds only silence: a download or a large corpus may take any time.
  const Watchdog watchdog(world_, std::chrono::duration<double>(config_.train.timeout));
  const Json summary = runtime::on_first_rank(world_, [&] { return open_output(); });
  const bool was_finished = summary.value("status", Json()) == name_of(Status::kFinished);
  const std::vector<fs::path> checkpoints = runtime::on_first_rank(world_, [&] {
    const std::vector<fs::path> own = checkpoint::CheckpointDirectory(config_.output).paths();
    std::vector<fs::path> listed = list_resume_points(config_);
    const bool is_other = own.empty()
                              ? was_finished && !listed.empty() &&
                                    OutputFolder::last_setting(config_, "checkpoint.resume") !=
                                        config_.checkpoint.resume.from
                              : !checkpoint::is_same_place(listed.at(0), own[0]);
    if (is_other) refuse_to_go_back(config_);
    return listed;
  });

  Start start;
  const auto find_checkpoint = [&] {
    start.point = runtime::first_whole(world_, checkpoints);
    if (!start.point.checkpoint) return;
    world_.together([&] { start.earlier = RunRecord::of(*start.point.checkpoint); });
  };
  // Verifying a checkpoint takes long, and a finished run may have no need of it.
  if (!was_finished) find_checkpoint();
  const Json earlier =
      was_finished ? summary.value("fingerprint", Json()) : start.earlier.fingerprint;
  if (earlier.is_object()) keep_automatic_settings(config_, earlier);
  device_ = world_.open_device(config_.train.device);
  runtime::FoundModel found = find_given_model();
  runtime::LoadedModel model = load_model_for(world_, *device_, config_, std::move(found));
  if (was_finished && has_finished(summary, model)) return std::nullopt;
  if (was_finished) find_checkpoint();

  std::optional<Resumption> resumption;
  if (start.point.checkpoint) resumption = {start.earlier, start.steps_done()};
  setup_ = set_up(world_, *device_, config_, std::move(model), resumption);
  start.fingerprint = fingerprint_of(world_, *setup_);
  runtime::on_first_rank(world_, [&] {
    if (start.point.checkpoint) require_resumable(start);
    output_->clear_leftovers();
    require_disk_space(*setup_, start.steps_done());
  });
  return start;
}

void Run::require_resumable(const Start& start) const {
  const fs::path& folder = start.point.checkpoint->folder();
  const Json& earlier = start.earlier.fingerprint;
  if (config_.lora.enabled) runtime::require_base_of(folder, setup_->model.weights);
  require_same_run(earlier, start.fingerprint, config_, str(folder));
  setup_->model.state_at(start.point.checkpoint);  // refuses tensors that are not this model's

  std::vector<std::string> changed = changed_keys(earlier, start.fingerprint);
  // The same command goes on with its own run. With other settings it is meant as a second try.
  const std::optional<std::string>& from = config_.checkpoint.resume.from;
  if (from && is_in_output(*from, config_) && !checkpoint::is_same_place(*from, folder) &&
      !changed.empty()) {
    refuse_to_go_back(config_);
  }
  // A run may be cut short to where it is, but else no change can take effect without a step.
  std::erase_if(changed, [](const auto& key) {
    return key == "train.steps" || key == "train.epochs" || key == "train.patience";
  });
  const int64_t steps_left = setup_->total_steps - start.steps_done();
  if (steps_left < 0 || (steps_left == 0 && (!changed.empty() || !is_in_output(folder, config_)))) {
    throw InputError(
        str(folder), " is of step ", start.steps_done(), ", and this run ends at step ",
        setup_->total_steps, ", so it would train nothing. Raise train.steps or ",
        "train.epochs, which count the earlier steps too. To start a new run from its ",
        "weights, give it as model.path; `sluice export` writes them as they are");
  }
}

// Returns the summary of the output's last job, which is empty if there is none.
Json Run::open_output() {
  config_.require_utf8();
  require_trackers(config_.track);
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
      checkpoint::CheckpointDirectory(config_.output).steps().empty()) {
    throw InputError(
        "the run in ", output_->path(),
        status == name_of(Status::kStopped) ? " stopped after step " : " had saved step ", *saved,
        ", but its checkpoints are gone. Restore them, or name another output");
  }
  return summary;
}

// Whether the output holds this very run, with all that it should leave. A finished run that needs
// more, an export or further steps, goes on from its last checkpoint like any other.
bool Run::has_finished(const Json& summary, const runtime::LoadedModel& model) {
  const Workload work = open_workload(world_, config_, model);
  const Json earlier = summary.value("fingerprint", Json::object());
  const Json now = fingerprint_of(world_, work, runtime::digest_of(world_, model));
  return runtime::on_first_rank(world_, [&] {
    require_same_run(earlier, now, config_, str(output_->path()));
    const Json dtype = summary.value("exported", Json());
    const bool current =
        summary.value("which", Json("last")) == name_of(config_.exported.which) &&
        (config_.exported.dtype ? dtype == name_of(*config_.exported.dtype) : !dtype.is_null()) &&
        summary.value("exported_as", Json("model")) == name_of(export_kind(model.source, config_));
    const bool exported = !config_.exported.at_end ||
                          (current && !checkpoint::StagedFolder::is_vacant(output_->model()));
    if (exported && changed_keys(earlier, now).empty()) return true;
    if (!checkpoint::CheckpointDirectory(config_.output).steps().empty()) return false;
    throw InputError("the run in ", output_->path(), " has finished, and kept no checkpoint to ",
                     exported ? "go on" : "export", " from. Name another output");
  });
}

void Run::evaluate() {
  world_.together([&] {
    if (config_.data.eval.given()) return;
    throw InputError("data.eval is not set; expected files, or a share of data.train such as 0.02");
  });
  if (config_.data.eval.held_out == 0) {  // then data.train is not needed, and need not exist
    config_.data.eval.sources = config_.data.eval_sources();
    const bool lm = config_.objective.type == objectives::ObjectiveType::kLm;
    config_.data.train = lm ? data::at_paths({"random"}) : config_.data.eval.sources;
  }
  const runtime::ResumePoint point = find_evaluated();
  const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint = point.checkpoint;
  // A checkpoint stands in for the `lora` settings, or else for model.path, unless that is the
  // reference model.
  bool stands_in = false;
  world_.together([&] {
    if (!checkpoint) return;
    const std::optional<checkpoint::AdapterConfig> saved =
        checkpoint::AdapterConfig::find(checkpoint->folder());
    const std::optional<std::string> start_from = config_.lora.start_from;
    config_.lora = saved ? saved->lora : checkpoint::LoraConfig();
    config_.lora.start_from = start_from;
    stands_in = !saved && !config_.objective.has_reference();
    if (stands_in) config_.model.path = checkpoint->folder();
  });
  device_ = world_.open_device(config_.train.device);
  runtime::FoundModel found = find_given_model();
  if (stands_in) found.verified = checkpoint;
  setup_ = set_up(world_, *device_, config_,
                  load_model_for(world_, *device_, config_, std::move(found)));
  log::info(
      "Evaluating ",
      checkpoint ? checkpoint->folder().string() : describe_weights(config_, setup_->model.source),
      " on ", format_count(setup_->data.corpus.eval->counts().rows), " rows");

  runner_.emplace(world_, *device_, setup_->model, setup_->plan, runtime_settings(setup_->config));
  const std::unique_ptr<objectives::Algorithm> algorithm =
      make_algorithm(*runner_, *setup_, reward_);
  checkpoint ? runner_->load_weights(checkpoint) : runner_->load_initial();
  algorithm->prepare({.checkpoint = checkpoint, .output = config_.output});
  const objectives::Evaluation result = algorithm->evaluate(nullptr).value();
  DivergenceGuard(*runner_, config_.objective.type).require_finite(result.metrics);
  log::info(result.describe(6));
}

runtime::ResumePoint Run::find_evaluated() {
  const std::string given = config_.model.path.value_or("");
  const std::string began_with = world_.on_first_rank(
      [&] { return OutputFolder::last_setting(config_, "model.path").value_or(given); });
  const std::vector<fs::path> checkpoints = runtime::on_first_rank(world_, [&] {
    std::vector<fs::path> listed = list_resume_points(config_);
    const std::optional<std::string>& from = config_.checkpoint.resume.from;
    if (from && is_in_output(*from, config_)) listed = {checkpoint::require_checkpoint(*from)};
    if (listed.empty() || given == began_with) return listed;
    std::vector<fs::path> named = checkpoint::find_checkpoints(given);
    if (!named.empty() && is_in_output(named[0], config_)) return named;
    return is_runs_own_model(listed[0]) ? listed : std::vector<fs::path>();
  });
  runtime::ResumePoint point = runtime::first_whole(world_, checkpoints);
  if (!point.checkpoint) return point;
  world_.together([&] {
    keep_automatic_settings(config_, RunRecord::of(*point.checkpoint).fingerprint);
    // The run's own start is still the base of its adapters, and its reference.
    const std::optional<fs::path> named = checkpoint::find_checkpoint(given);
    if (named && is_in_output(*named, config_)) config_.model.path = began_with;
  });
  return point;
}

// Whether model.path is the one that the checkpoint's run began with, and has only moved. A bare
// config has no weights to evaluate.
bool Run::is_runs_own_model(const fs::path& checkpoint) const {
  const runtime::ModelSource source =
      runtime::ModelSource::locate(model_request(config_), data::HubFiles::kAll);
  if (source.is_random()) return true;
  const models::Architecture architecture = source.architecture();
  const plan::ModelLayout layout = models::layout_of(architecture, {.sequence_length = 1});
  const std::string identity =
      model_identity(source.config, source.open(layout, architecture, config_.train.seed));
  return same_identity(RunRecord::of(checkpoint::Checkpoint(checkpoint)).fingerprint["model.path"],
                       identity);
}

}  // namespace sluice::train
