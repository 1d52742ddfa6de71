#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "sluice/scaler/sharded_grad_scaler.h"
#include "src/data/dataset.h"
#include "src/engine/executor.h"
#include "src/engine/shards.h"

namespace sluice {

class GatheredWeights;
class KeyValueCache;
class Objective;
class Team;
struct WeightScales;
struct Continuation;
struct MicroBatch;
struct Network;
enum class Pass : uint8_t;

// This rank's part of a global batch, which is its whole team's. It may be empty.
struct RankBatch {
  std::vector<Row> rows;
  int64_t first_row = 0;  // the place of rows[0] in the global batch
};

struct StepSettings {
  double lr = 0;
  RandomKey dropout;
  bool apply = true;  // else the step changes nothing
};

// Equal on all ranks, but for the last two.
struct StepResult {
  float grad_norm = 0;  // unscaled, before clipping
  bool applied = false;
  // Under backward overlap, a gradient that is not finite although the loss is comes too late to
  // skip the step. Some units are then a step ahead of the others.
  bool partly_applied = false;
  ScaleOutcome scale = ScaleOutcome::kClean;
  std::optional<int> non_finite_unit;  // the first, in the order of backward
  std::vector<double> totals;          // the objective's, summed over the ranks
  int64_t collective_bytes = 0;        // that this rank received
  Stalls stalls{};
};

// ZeRO-3 on one rank: its shard of every unit's weights, gradient and optimizer state, wherever the
// plan puts them. One thread uses it. Whatever runs the model is collective.
class Engine {
 public:
  struct Resources {
    World& world;
    Device& device;
    Communicator& group;  // on the device's memory
    std::vector<std::string> nvme_paths;
    Watchdog* watchdog = nullptr;
    IoFeatures io;
  };

  // Takes all of the plan's memory. Everything passed by reference must outlive the engine.
  Engine(Network& model, const Plan& plan, const OptimizerConfig& optimizer,
         const ScalerConfig& scaler, const Resources& resources);
  ~Engine();

  // Returns once the norm is known. The update goes on, and whatever needs it waits for it.
  // The objective must multiply its gradients by scaler().scale(), which is 1 unless under fp16.
  StepResult step(const RankBatch& batch, Objective& objective, const StepSettings& settings);
  // Runs as many rows as a step may have through the model, with no dropout.
  void evaluate(const RankBatch& batch, Objective& objective);
  void evaluate_reference(const RankBatch& batch, Objective& objective);
  // Runs these tokens through the model, which reads and extends the cache. There may be none.
  void extend(std::span<const Continuation> parts, KeyValueCache& cache, Objective& objective);
  // While `work` runs, the weights stay whole on the device, and evaluate() and extend() involve no
  // other rank outside a team. The weights must not change meanwhile.
  void with_weights_gathered(const std::function<void()>& work);
  bool is_gathered() const { return gathered_ != nullptr; }
  // The objective's totals, summed over the ranks.
  std::vector<double> totals_of(const Objective& objective);
  // Waits for pending updates.
  void drain();

  int64_t updates() const { return updates_; }  // applied so far
  void set_updates(int64_t updates) { updates_ = updates; }
  int64_t collective_bytes() const { return executor_.collective_bytes(); }  // received so far
  const ModelLayout& layout() const;
  World& world() const { return resources_.world; }
  Shards& shards() { return shards_; }
  ShardedGradScaler& scaler() { return scaler_; }
  const Storage& storage() const { return storage_; }
  Timeline& timeline() { return executor_.timeline(); }

 private:
  std::vector<MicroBatch> split(const RankBatch& batch, std::optional<RandomKey> dropout) const;
  void run_sweeps(std::span<const MicroBatch> batches, Objective& objective, Pass pass,
                  const Executor::Inputs& update = {});
  void run_sweep(const Schedule& schedule, std::span<const MicroBatch> batches,
                 Objective& objective, Pass pass, const Executor::Inputs& update = {},
                 WeightScales* scales = nullptr);
  StepResult agree_on_step(const Objective& objective);

  Network& model_;
  Plan plan_;
  OptimizerConfig optimizer_;
  Resources resources_;
  ShardedGradScaler scaler_;
  Schedules schedules_;
  Storage storage_;
  std::unique_ptr<Activations> activations_;  // outlives an exception, as copies of its tensors do
  Executor executor_;                         // after those two, so that its work ends first
  Shards shards_;
  std::unique_ptr<Team> team_;  // null, unless ranks share rows
  const GatheredWeights* gathered_ = nullptr;
  int64_t updates_ = 0;
};

}  // namespace sluice
