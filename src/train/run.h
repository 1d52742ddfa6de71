#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "dist/stop_signals.h"
#include "sluice/dist/world.h"
#include "src/objectives/judge.h"
#include "src/train/trainer.h"

namespace sluice::train {

// The `train` and `eval` commands, from the config on. Every rank has one, and calls one of them.
class Run {
 public:
  // `reward`, if given, stands in for objective.reward.
  Run(World& world, config::Config config, objectives::Judge reward = {});
  // After a failure that the other ranks do not know of, abort instead: this would wait for them.
  ~Run();

  // Starts, resumes, or finds that there is nothing left to do. `signals` may be null; it catches
  // all of them from when the data is prepared.
  Ending train(StopSignals* signals);
  // Evaluates the checkpoint that a run would go on from, or model.path if there is none or that is
  // another model than the run began with. It writes nothing.
  void evaluate();

  // Whether the output has been changed, so that no error counts as bad input any more.
  bool has_begun() const { return begun_; }

 private:
  struct Start;
  std::optional<Start> prepare();  // nothing, if the run has finished
  Json open_output();
  bool has_finished(const Json& summary, const runtime::LoadedModel& model);
  void require_resumable(const Start& start) const;
  runtime::FoundModel find_given_model();  // and takes over the settings of its adapter
  runtime::ResumePoint find_evaluated();
  bool is_runs_own_model(const std::filesystem::path& checkpoint) const;

  World& world_;
  config::Config config_;  // as it was given; the setup has the run's
  objectives::Judge reward_;
  std::unique_ptr<OutputFolder> output_;  // on the first rank
  std::unique_ptr<Device> device_;
  std::optional<Setup> setup_;
  std::optional<runtime::ModelRunner> runner_;
  std::optional<Trainer> trainer_;
  bool begun_ = false;
};

}  // namespace sluice::train
