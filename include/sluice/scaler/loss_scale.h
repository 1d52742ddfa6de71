#pragma once

#include <cstdint>

#include "sluice/core/json.h"
#include "sluice/scaler/config.h"

namespace sluice {

// What a step meant for the scale.
enum class ScaleOutcome : uint8_t {
  kClean,      // no overflow
  kSearching,  // an overflow, and the scale is still coming down, so the next step may do better
  kAtFloor,    // an overflow that calls for a scale below the floor
  kFixed,      // an overflow, under a scale that never backs off
};

// The factor on the loss that keeps fp16 gradients from vanishing: as large as does not overflow.
//
// With a hysteresis of 1 and above the floor, the scales are torch.amp.GradScaler's, bit for bit.
// A larger hysteresis is DeepSpeed's: only growth restores the overflows that it tolerates.
class LossScale {
 public:
  explicit LossScale(const ScalerConfig& config);  // validates it

  float scale() const { return scale_; }
  // Once a step, and with the same `overflow` on every rank.
  ScaleOutcome update(bool overflow);

  Json state() const;
  // Throws an InputError, and changes nothing, unless `state` is as from state(). Where it was
  // saved under other settings, this one's floor, hysteresis or fixed scale win.
  void load_state(const Json& state);

 private:
  ScaleOutcome back_off();
  void count_clean_step();

  ScalerConfig config_;
  float scale_;
  int64_t clean_steps_ = 0;  // since the last overflow or growth
  int64_t tolerated_ = 0;    // overflows since the last growth that left the scale alone
};

}  // namespace sluice
