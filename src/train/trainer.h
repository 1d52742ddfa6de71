#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "src/objectives/judge.h"
#include "src/train/divergence.h"
#include "src/train/evaluator.h"
#include "src/train/metrics.h"
#include "src/train/saving.h"
#include "src/train/setup.h"
#include "src/train/tracking.h"

namespace sluice::train {

enum class Ending : uint8_t {
  kDone,
  kInterrupted,  // saved, and to be run again
};

// objective.type's. Bad input is refused here. `reward`, if given, stands in for objective.reward.
std::unique_ptr<objectives::Algorithm> make_algorithm(runtime::ModelRunner& runner,
                                                      const Workload& work,
                                                      const objectives::Judge& reward);

// The training loop. Every rank has one, and all of it is collective.
class Trainer {
 public:
  // Only the first rank has an `output`.
  Trainer(const Setup& setup, runtime::ModelRunner& runner, OutputFolder* output,
          const objectives::Judge& reward);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // Takes over the output, once the runner has loaded `checkpoint`, which may be null.
  void begin(std::shared_ptr<const checkpoint::Checkpoint> checkpoint, Json fingerprint);
  Ending train(const StopSignals* signals);

 private:
  engine::ParameterStore& store() const { return runner_.runtime().store(); }
  Json hardware() const {
    return hardware_of(config_, setup_.plan.device, setup_.plan.mesh.ranks());
  }
  void restore(const checkpoint::Checkpoint& checkpoint);
  void open_metrics();
  void loop(Pacing& pacing);
  void save_and_decide(Pacing& pacing);  // whether to go on
  std::optional<std::string> confirmed(std::optional<std::string> interruption, Pacing& pacing);
  Ending finish(Pacing& pacing);
  objectives::StopCheck stop_check(Pacing& pacing);
  void prepare_algorithm(Pacing& pacing);
  double current_lr() const;
  void take_step(const Pacing& pacing);
  void log_step(const objectives::Algorithm::Outcome& outcome, double lr, float loss_scale);
  void mix_reference_if_due();
  bool ends_unsaved() const;
  bool ends_early() const;
  void evaluate(Pacing& pacing, bool may_stop);
  RunRecord record() const;
  void add_to_checkpoint(const std::filesystem::path& folder) const;
  void export_once();
  int64_t load_best();  // returns its step
  // Collective, unless the run has failed: the other ranks may be out of reach then, so the peaks
  // are this rank's own.
  Json summarize(Status status) const;
  void conclude(Status status);
  void record_failure(const std::string& message);

  const Setup& setup_;
  runtime::ModelRunner& runner_;
  config::Config config_;  // the setup's, with the output where it is now
  OutputFolder* output_;
  std::unique_ptr<MetricsLog> metrics_;  // on the first rank, like the next
  std::optional<Tracking> tracking_;
  Json fingerprint_;
  std::shared_ptr<void> tensor_cap_;
  std::unique_ptr<objectives::Algorithm> algorithm_;
  DivergenceGuard guard_;
  Evaluator evaluator_;
  SavePolicy saving_;
  // Until the algorithm has seen it. NFS could not prune it while its files are open.
  std::shared_ptr<const checkpoint::Checkpoint> resumed_from_;

  std::atomic<int64_t> step_ = 0;  // steps done; the watchdog's thread reads it
  int64_t position_ = 0;  // the place in the data: as step_, unless the batch size has been changed
  bool owes_evaluation_ = false;             // of the step that it begins at
  std::optional<std::string> interruption_;  // why it stops early, once it must
  std::optional<DType> exported_;
  int64_t exported_step_ = 0;
  double peak_flops_ = 0;  // of all ranks together
  double step_began_ = 0;
};

}  // namespace sluice::train
