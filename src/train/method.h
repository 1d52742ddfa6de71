#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "sluice/train/reward_function.h"
#include "src/train/batches.h"
#include "src/train/metrics.h"
#include "src/train/worker.h"

namespace sluice {

// Asked between the batches of long work, by all ranks together. May be null.
using StopCheck = std::function<bool()>;

// What an objective.type does with the data: how a batch becomes a step, and what is said of it.
// All but save_to() is collective.
class Algorithm {
 public:
  // What lies ahead, once the state is loaded.
  struct ResumeContext {
    std::shared_ptr<const Checkpoint> checkpoint;  // that it came from, if any
    int64_t batches = 0;                           // all that will be trained on lie below this
    bool may_write = false;                        // to the output
    StopCheck should_stop;
  };
  struct StepInput {
    int64_t batch = 0;   // as the Sampler counts
    int64_t repeat = 0;  // steps taken on it so far
    double lr = 0;
    RandomKey dropout;
  };
  struct Outcome {
    GlobalBatch batch;
    StepResult result;
    Metrics figures;
  };

  // Bad input is refused here. `reward`, if given, stands in for objective.reward.
  static std::unique_ptr<Algorithm> make(Worker& worker, const RewardFunction& reward);
  virtual ~Algorithm() = default;

  // It may take long. If it is told to stop, no step may follow.
  virtual void prepare(const ResumeContext& /*outlook*/) {}
  virtual Outcome step(const StepInput& turn) = 0;
  // On data.eval. Nothing, if it is told to stop.
  virtual std::optional<Metrics> evaluate(const StopCheck& should_stop) = 0;
  // On the first rank: adds to a checkpoint what the next step needs of this one's batch.
  virtual void save_to(const std::filesystem::path& /*folder*/) const {}
};

// Calls `visit` with the rows of each batch of data.eval, in order. False if it has stopped early.
bool for_each_evaluation_batch(Worker& worker, const StopCheck& should_stop,
                               const std::function<void(const std::vector<int64_t>&)>& visit);

}  // namespace sluice
