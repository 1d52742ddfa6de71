#include "sluice/train/trainer.h"

#include <utility>

#include "sluice/checkpoint/shelf.h"
#include "sluice/core/log.h"
#include "sluice/train/fingerprint.h"
#include "sluice/train/plan_report.h"
#include "sluice/train/run.h"

namespace sluice {

struct Trainer::Start {
  ResumePoint point;
  Json fingerprint;
};

Trainer::Trainer(World& world, Config config, RewardFunction reward)
    : world_(world), config_(std::move(config)), reward_(std::move(reward)) {}

Trainer::~Trainer() = default;

Ending Trainer::train(const StopSignals* signals) {
  world_.require_same(to_text(config_.to_json(), 1), "the config");
  const std::optional<Start> start = prepare();
  if (!start) {
    log::info("The run in ", config_.output, " has finished already");
    return Ending::kDone;
  }
  ready_->announce();

  worker_ = std::make_unique<Worker>(*ready_);
  run_ = std::make_unique<Run>(*worker_, output_.get(), start->fingerprint, reward_);
  run_->begin(start->point);
  begun_ = true;
  return run_->train(signals);
}

std::optional<Trainer::Start> Trainer::prepare() {
  // With no notes it minds only silence: a download or a large corpus may take any time.
  const Watchdog watchdog(world_, std::chrono::duration<double>(config_.train.timeout));
  const Json summary = Json::parse(world_.on_first_rank([&] { return to_text(open_output()); }));
  ready_ = std::make_unique<Preparation>(world_, config_);
  ready_->build_model();
  if (has_finished(summary)) return std::nullopt;

  const ResumePoint point = find_resume_point(world_, config_);
  const RunRecord earlier = point.checkpoint ? RunRecord::of(*point.checkpoint) : RunRecord();
  std::optional<BatchSplit> split;
  if (earlier.hardware == hardware_of(*ready_)) {
    split = {.micro_batch = earlier.micro_batch, .sweep = narrow<int>(earlier.sweep)};
  }
  ready_->choose_plan(split);
  ready_->open_data();
  const Json fingerprint = fingerprint_of(*ready_);
  world_.on_first_rank([&] {
    if (point.checkpoint) {
      if (ready_->adapter) require_base_of(point.checkpoint->folder(), *ready_->weights);
      require_same_run(earlier.fingerprint, fingerprint, config_, str(point.checkpoint->folder()));
    }
    require_disk_space(config_, ready_->source, ready_->layout(), ready_->plan, ready_->machine,
                       point.checkpoint ? point.checkpoint->manifest().step : 0,
                       ready_->total_steps);
    return "";
  });
  return Start{point, fingerprint};
}

// Returns the summary of the output's last job, which is empty if there is none.
Json Trainer::open_output() {
  output_ = std::make_unique<OutputFolder>(config_);
  if (output_->used() && !config_.checkpoint.resume.allowed) {
    throw InputError("checkpoint.resume is false, but ", output_->path(),
                     " holds a run already. Name another output, or remove that one");
  }
  Json summary = output_->summary().value_or(Json::object());
  if (summary.value("status", Json()) == name_of(Status::kStopped) &&
      Shelf(config_.output).steps().empty()) {
    throw InputError("the run in ", output_->path(), " stopped after step ", summary["step"],
                     ", but its checkpoints are gone. Restore them, or name another output");
  }
  return summary;
}

// Whether the output holds this very run, with all that it should leave. A finished run that needs
// more, an export or further steps, goes on from its last checkpoint like any other.
bool Trainer::has_finished(const Json& summary) {
  if (summary.value("status", Json()) != name_of(Status::kFinished)) return false;
  ready_->open_data();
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
        !config_.exported.at_end || (current && std::filesystem::exists(output_->path() / "model"));
    if (exported && changed_keys(earlier, now).empty()) return "finished";
    if (!Shelf(config_.output).steps().empty()) return "";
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
  const ResumePoint point = find_resume_point(world_, config_);
  ready_ = std::make_unique<Preparation>(world_, config_, point.checkpoint);
  ready_->build_model();
  ready_->choose_plan();
  ready_->open_data();
  log::info("Evaluating ",
            point.checkpoint ? point.checkpoint->folder().string() : ready_->describe_weights(),
            " on ", format_count(ready_->corpus.eval->counts().rows), " rows");

  worker_ = std::make_unique<Worker>(*ready_);
  const std::unique_ptr<Method> method = Method::make(*worker_, reward_);
  worker_->load(point.checkpoint, Worker::Parts::kWeights);
  method->prepare({point.checkpoint});
  log::info(describe_figures(method->evaluate(nullptr).value_or(Figures()), 6));
}

}  // namespace sluice
