#pragma once

#include <cstdint>

namespace sluice {

class Fields;

// The `scaler` section. The defaults are torch.amp.GradScaler's, which has no floor.
struct ScalerConfig {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // clean steps in a row
  int64_t hysteresis = 1;          // overflows since the last growth, before the scale backs off
  double min_scale = 1;

  static ScalerConfig fixed(double scale) {
    return {.initial_scale = scale, .growth_factor = 1, .backoff_factor = 1};
  }
  bool is_fixed() const { return growth_factor == 1 && backoff_factor == 1; }

  void declare(Fields& fields);
  // Throws an InputError if a value is out of range, or the scale would start below its floor.
  void validate() const;
};

}  // namespace sluice
