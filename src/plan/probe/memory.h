// How fast memory is, in bytes a second. Each takes about `seconds`.
#pragma once

#include "sluice/core/device.h"

namespace sluice {

// Reads and writes together. `threads` copy when the device is the CPU.
double measure_device_memory(Device& device, int threads, double seconds);

// Between host and device, each way while both are busy.
double measure_link(Device& device, double seconds);

}  // namespace sluice
