#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "sluice/train/generator.h"
#include "sluice/train/method.h"
#include "sluice/train/metrics.h"
#include "sluice/train/output_folder.h"
#include "sluice/train/pacing.h"
#include "sluice/train/resume.h"
#include "sluice/train/summary.h"
#include "sluice/train/trainer.h"
#include "sluice/train/worker.h"

namespace sluice {

// The training loop. Every rank has one, and all of it is collective.
class Run {
 public:
  // Only the first rank has an `output`.
  Run(Worker& worker, OutputFolder* output, Json fingerprint, const RewardFunction& reward);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  // Loads the state, and only then touches the output.
  void begin(const ResumePoint& point);
  Ending train(const StopSignals* signals);

 private:
  void loop(Pacing& pacing);
  Ending finish(Pacing& pacing);
  StopCheck stop_check(Pacing& pacing);
  void prepare_method(Pacing& pacing);
  void take_step();
  void mix_reference_if_due();
  void on_non_finite(const StepResult& result, float loss_scale);
  bool is_evaluation_due() const;
  void evaluate(const StopCheck& should_stop);
  void save(Pacing& pacing);
  void export_once();
  void conclude(Status status);
  void record_failure(const std::string& message);

  Worker& worker_;
  const Preparation& ready_;
  const Config& config_;
  OutputFolder* output_;
  std::optional<MetricsLog> metrics_;  // on the first rank
  Json fingerprint_;
  std::unique_ptr<Method> method_;
  std::vector<Tokens> sample_prompts_;
  std::optional<Generator> sample_generator_;
  std::shared_ptr<const Checkpoint> resumed_from_;  // until the method has seen it

  std::atomic<int64_t> step_ = 0;  // steps done; the watchdog's thread reads it
  int64_t turns_ = 0;  // the place in the data: as step_, unless the batch size has been changed
  int64_t skips_in_a_row_ = 0;               // not counting fp16's search for a scale
  bool overflowing_ = false;                 // the last step's gradient was not finite
  std::optional<int64_t> saved_step_;        // of the output's newest checkpoint
  bool owes_evaluation_ = false;             // of the step that it has resumed from
  std::optional<std::string> interruption_;  // why it stops early, once it must
  std::optional<DType> exported_;
  double step_began_ = 0;
};

}  // namespace sluice
