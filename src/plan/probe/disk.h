// What the disks can do with nothing else in the way: large requests, in a queue that stays full.
#pragma once

#include <limits>

#include "sluice/offload/swap_store.h"

namespace sluice {

// Bytes a second.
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

}  // namespace sluice
