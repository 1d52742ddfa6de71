#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/progress.h"
#include "dist/watchdog.h"
#include "src/checkpoint/initial_state.h"
#include "src/checkpoint/weight_digest.h"
#include "src/engine/hook_driver.h"
#include "src/engine/schedule_driver.h"

namespace sluice::runtime {

// One rank's engine, connected to the other ranks'. Every front end trains through one. Making it
// takes the plan's memory, and is collective.
class Runtime {
 public:
  struct Settings {
    OptimizerConfig optimizer;
    ScalerConfig scaler;
    MemoryConfig memory;
    // These two are for a front end that owns the process. With a timeout, in seconds, the job ends
    // if it hangs for that long.
    std::optional<double> timeout;
    bool is_command = false;  // it shows its progress
    // For a model with hooks that shares its ranks with others. It must outlive the runtime.
    engine::Rendezvous* rendezvous = nullptr;
  };

  // The first three must outlive it.
  Runtime(World& world, Device& device, const plan::ModelLayout& layout, const plan::Plan& plan,
          const Settings& settings);

  // Sets one part of the state of those units. `digest`, if given, takes the base's tensors as
  // they go by, in the first replica alone. It involves no other rank.
  void load(const checkpoint::InitialState& state, optim::StatePart part,
            engine::Shards::Units units = engine::Shards::Units::kAll,
            checkpoint::WeightDigest* digest = nullptr);

  // Tells the watchdog that this rank has made progress, and what it does now. Thread safe.
  void note(std::string what);
  void note(int64_t step, std::string what);
  // Null in a program of the user's, whose standard output is its own.
  std::unique_ptr<log::Progress> progress(std::string what, int64_t total_bytes) const;
  // As in Watchdog.
  void set_last_action(std::function<void(const std::string& message)> action);

  World& world() const { return world_; }
  Device& device() const { return device_; }
  const plan::ModelLayout& layout() const { return store_->layout(); }
  const plan::Plan& plan() const { return store_->plan(); }
  engine::ParameterStore& store() const { return *store_; }
  engine::ScheduleDriver& driver() const { return *driver_; }
  engine::HookDriver* hooks() const { return hooks_.get(); }  // null, unless the model has them
  // The whole fp32 master of each of a unit's parameters, on the host. Collective.
  std::vector<at::Tensor> gather(int unit);

 private:
  World& world_;
  Device& device_;
  bool is_command_;
  std::atomic<int64_t> step_ = 0;
  std::unique_ptr<engine::ParameterStore> store_;
  std::unique_ptr<engine::ScheduleDriver> driver_;
  // They end before the store: after an exception, a gather into that may still be under way.
  std::optional<engine::Groups> groups_;
  std::unique_ptr<Watchdog> watchdog_;  // may be null
  engine::Rendezvous own_rendezvous_;
  std::unique_ptr<engine::HookDriver> hooks_;
};

}  // namespace sluice::runtime
