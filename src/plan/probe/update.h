// How fast the Adam update runs through a pipeline, with bf16 weights and gradients on the host.
#pragma once

#include <cstdint>

#include "sluice/offload/pipeline.h"

namespace sluice {

// A remainder and two moments.
inline constexpr int64_t kStateBytesPerParameter = 10;

struct UpdateTrial {
  int64_t units = 1;            // a job each
  int64_t unit_parameters = 0;  // a multiple of kPageBytes
  PipelineShape lanes;
  SwapStore* store = nullptr;  // where the state rests; if null, on the host
  double seconds = 0;          // passes over all units are repeated for about this long
};

// Parameters a second.
double measure_update(Device& device, const UpdateTrial& trial);

}  // namespace sluice
