#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "dist/stop_signals.h"
#include "sluice/dist/world.h"
#include "src/config/config.h"

namespace sluice::train {

// When to save and when to stop. Signals and clocks differ between ranks, so what each rank sees is
// reduced before any acts on it.
class Pacing {
 public:
  enum class Save : uint8_t {
    kNo,
    kIfRoom,  // the check of the disk before the run has not counted on it
    kYes,
  };
  struct Decision {
    Save save = Save::kNo;
    std::optional<std::string> interruption;  // why to stop and ask to be run again
  };

  // `save_seconds` is what an earlier job has measured. Else `checkpoint_bytes` stands in for it,
  // and a job with a deadline saves after its first step to find out.
  Pacing(World& world, const config::Config& config, const StopSignals* signals,
         int64_t checkpoint_bytes, std::optional<double> save_seconds);

  // Ends the step's time, for a caller that deals with a save before it asks after_step().
  void time_step();
  // Collective. Other long work asks after each of its batches too.
  Decision after_step(int64_t step);
  bool is_due_by_count(int64_t step) const;
  void began_save();  // which goes on beside the steps
  // With no `seconds`, the save has been left out or given up.
  void saved(std::optional<double> seconds);

 private:
  World& world_;
  const checkpoint::CheckpointConfig& saving_;
  const StopSignals* signals_;      // may be null
  std::optional<double> deadline_;  // on the clock of seconds_now(), like the next two
  double last_step_;
  double last_save_;
  double longest_step_ = 0;  // between two decisions
  double save_seconds_;
  bool must_time_a_save_;
  bool is_saving_ = false;
};

}  // namespace sluice::train
