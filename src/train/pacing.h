#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "sluice/dist/stop_signals.h"
#include "sluice/dist/world.h"
#include "sluice/train/config.h"

namespace sluice {

// When to save and when to stop. Signals and clocks differ between ranks, so what each rank sees is
// reduced before any acts on it.
class Pacing {
 public:
  struct Decision {
    bool save = false;
    std::optional<std::string> interruption;  // why to stop and ask to be run again
  };

  // `checkpoint_bytes` stands in for the time of a save, until there has been one.
  Pacing(World& world, const Config& config, const StopSignals* signals, int64_t checkpoint_bytes);

  // Collective. Other long work asks after each of its batches too.
  Decision after_step(int64_t step);
  void saved(double seconds);

 private:
  World& world_;
  const CheckpointConfig& saving_;
  const StopSignals* signals_;      // may be null
  std::optional<double> deadline_;  // on the clock of seconds_now(), like the next two
  double last_step_;
  double last_save_;
  double longest_step_ = 0;  // between two decisions
  double save_seconds_;
};

}  // namespace sluice
