#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "src/train/checkpointer.h"
#include "src/train/divergence.h"
#include "src/train/generator.h"
#include "src/train/method.h"
#include "src/train/metrics.h"
#include "src/train/output_folder.h"
#include "src/train/pacing.h"
#include "src/train/resume.h"
#include "src/train/summary.h"
#include "src/train/trainer.h"
#include "src/train/worker.h"

namespace sluice {

// The training loop. Every rank has one, and all of it is collective.
class Run {
 public:
  // Only the first rank has an `output`.
  Run(Worker& worker, OutputFolder* output, const RewardFunction& reward);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  // Takes over the output, once the worker has loaded `point`.
  void begin(ResumePoint point, Json fingerprint);
  Ending train(const StopSignals* signals);

 private:
  void restore(const Checkpoint& checkpoint);
  void open_metrics();
  void loop(Pacing& pacing);
  Ending finish(Pacing& pacing);
  StopCheck stop_check(Pacing& pacing);
  void prepare_method(Pacing& pacing);
  double current_lr() const;
  void take_step();
  void mix_reference_if_due();
  bool is_evaluation_due() const;
  void evaluate(const StopCheck& should_stop);
  RunRecord record() const;
  void export_once();
  void conclude(Status status);
  void record_failure(const std::string& message);

  Worker& worker_;
  const Preparation& ready_;
  const Config& config_;
  OutputFolder* output_;
  std::optional<MetricsLog> metrics_;  // on the first rank
  Json fingerprint_;
  std::unique_ptr<Algorithm> method_;
  DivergenceGuard guard_;
  Checkpointer checkpointer_;
  std::vector<Tokens> sample_prompts_;
  std::optional<Generator> sample_generator_;
  // Until the method has seen it. NFS could not prune it while its files are open.
  std::shared_ptr<const Checkpoint> resumed_from_;

  std::atomic<int64_t> step_ = 0;  // steps done; the watchdog's thread reads it
  int64_t turns_ = 0;  // the place in the data: as step_, unless the batch size has been changed
  bool owes_evaluation_ = false;             // of the step that it has resumed from
  std::optional<std::string> interruption_;  // why it stops early, once it must
  std::optional<DType> exported_;
  double step_began_ = 0;
};

}  // namespace sluice
