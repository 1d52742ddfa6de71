// No LibTorch.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>

#include "dist/stop_signals.h"
#include "sluice/dist/world.h"
#include "sluice/train/reward_function.h"
#include "src/train/config.h"

namespace sluice {

class OutputFolder;
class Preparation;
class Run;
class Worker;
struct ResumePoint;

enum class Ending : uint8_t {
  kDone,
  kInterrupted,  // saved, and to be run again
};

// The `train` and `eval` commands, from the config on. Every rank has one, and calls one of them.
class Trainer {
 public:
  // `reward`, if given, stands in for objective.reward.
  Trainer(World& world, Config config, RewardFunction reward = {});
  // After a failure that the other ranks do not know of, abort instead: this would wait for them.
  ~Trainer();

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
  bool has_finished(const Json& summary);
  void require_resumable(const Start& start) const;
  ResumePoint find_evaluated();
  bool is_runs_own_model(const std::filesystem::path& checkpoint) const;

  World& world_;
  Config config_;
  RewardFunction reward_;
  std::unique_ptr<OutputFolder> output_;  // on the first rank
  std::unique_ptr<Preparation> ready_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<Run> run_;
  bool begun_ = false;
};

}  // namespace sluice
