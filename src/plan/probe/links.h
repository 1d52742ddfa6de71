// Measures the links between a job's ranks, with all of them busy at once. Collective.
#pragma once

#include <functional>

#include "sluice/dist/world.h"
#include "src/plan/machine.h"

namespace sluice::plan {

// Queues one collective on fp32 memory, of which each member has an equal slice.
using Collective = std::function<Event(Communicator& group, Buffer whole, Buffer own_slice)>;

// The other members' slices, in bytes a second, for the slowest rank. It takes two seconds at most,
// unless the links are slower than a few MB/s.
double measure_collective(World& world, Device& device, Communicator& group,
                          const Collective& collective);

// The machine's rates, with those of its own links within a node and between nodes.
Rates with_measured_links(World& world, Device& device, const Machine& machine);

}  // namespace sluice::plan
