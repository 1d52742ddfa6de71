// Measures how fast this machine's memory, update and disks are.
#pragma once

#include <cstdint>
#include <limits>

#include "sluice/core/device.h"
#include "sluice/core/event.h"
#include "sluice/offload/pipeline.h"
#include "sluice/offload/swap_store.h"
#include "sluice/optim/config.h"

namespace sluice::plan {

// How often a second `work` runs, when it is repeated for about `seconds`, and at least once.
template <class Work>
double runs_per_second(double seconds, Work work) {
  const double began = seconds_now();
  for (int runs = 1;; ++runs) {
    work();
    if (const double taken = seconds_now() - began; taken >= seconds) return runs / taken;
  }
}

// The device's memory, in bytes a second, reads and writes together. It takes about `seconds`.
// `threads` copy when the device is the CPU.
double measure_device_memory(Device& device, int threads, double seconds);

// Likewise between host and device, each way while both are busy.
double measure_link(Device& device, double seconds);

// A remainder and two moments.
inline constexpr int64_t kStateBytesPerParameter = 10;

struct UpdateTrial {
  int64_t units = 1;            // a job each
  int64_t unit_parameters = 0;  // a multiple of kPageBytes
  PipelineShape lanes;
  SwapStore* store = nullptr;  // where the state rests; if null, on the host
  double seconds = 0;          // passes over all units are repeated for about this long
  StateFormat state = StateFormat::kFp32;
};

// The parameters a second that the Adam update takes through a pipeline, with bf16 weights and
// gradients on the host.
double measure_update(Device& device, const UpdateTrial& trial);

// What the disks can do with nothing else in the way: large requests, in a queue that stays full.
// Each is in bytes a second.
struct DiskRates {
  double first_write = 0;  // the file system has more to record than for a rewrite
  double read = 0;
  double rewrite = 0;
  double together = 0;  // as many reads as rewrites, all counted

  // For work that reads bytes and writes them back: together or in turn, whichever is faster.
  double round_trip() const;
};

// Writes as much of a new `store` as it can in `seconds`, and makes three more passes over that.
// It leaves random fp32 values between 1 and 2, which no disk can compress and Adam can work on.
DiskRates measure_disk(SwapStore& store, double seconds = std::numeric_limits<double>::infinity());

}  // namespace sluice::plan
