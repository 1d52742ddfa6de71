// From the hardware and the budgets to the machine that the planner takes.
#pragma once

#include <optional>

#include "sluice/dist/world.h"
#include "sluice/plan/config.h"
#include "src/plan/gpus.h"
#include "src/plan/machine.h"

namespace sluice::plan {

// The machine that the job is running on, as its poorest rank finds it. A rank trades
// activations with `all_to_all_ranks`, itself included. Collective.
Machine probe_machine(World& world, const Device& device, const MemoryConfig& memory,
                      int all_to_all_ranks = 1);

struct Cluster {
  DeviceKind device = DeviceKind::kCpu;
  int ranks = 1;
  int nodes = 1;
  int threads_per_node = 1;
  int all_to_all_ranks = 1;
  const Gpu* gpu = nullptr;
};

// A machine of nodes like this one, or like those that the cluster's `gpu` comes in, but for the
// budgets that `memory` gives.
Machine assume_machine(const Cluster& cluster, const MemoryConfig& memory);

}  // namespace sluice::plan
