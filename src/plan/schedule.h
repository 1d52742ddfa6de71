// A plan as a plain list of operations.
//
// An operation names its queue, and the places that it reads and writes. The list means what it
// would mean run one by one, in order. The executor runs the queues side by side, and keeps that
// meaning by making each operation wait for the earlier ones that it conflicts with (hazards.h).
// A schedule depends on the plan alone: every rank has the same one, but for its slice of a unit.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "src/plan/memory.h"
#include "src/plan/plan.h"

namespace sluice::plan {

enum class Queue : uint8_t {
  kCompute,
  kToDevice,
  kToHost,
  kCollective,
  kAccumulate,
  kUpdateLanes,  // these two are pipelines, which do not finish their work in order
  kTransferLanes,
};
constexpr auto enum_names(Queue /*tag*/) {
  return std::array{"compute",    "to device", "to host",       "collective",
                    "accumulate", "update",    "transfer lanes"};
}
constexpr bool is_in_order(Queue queue) { return queue < Queue::kUpdateLanes; }

enum class Action : uint8_t {
  kFetch,    // reads[0], a shard of weights or a running sum, to writes[0]
  kGather,   // writes[0] from every rank's reads[0]
  kClear,    // zeroes writes[0]
  kForward,  // this and the next three: a block reads weights and adds to gradients
  kLoss,     // the objective runs the head
  kRecompute,
  kBackward,
  kSwapOut,        // saved activations to writes[0]
  kDrop,           // frees the tensors that were swapped out
  kReserve,        // makes them again, empty
  kSwapIn,         // fills them from reads[0]
  kReduceScatter,  // writes[0] from every rank's reads[0]
  kAccumulate,     // reads[0] into writes[0], and its squared norm into writes[1], if given
  kStore,          // reads[0], a gradient or its squared norm, to writes[0]
  kUpdate,         // from a gradient and its squared norm: writes weights and optimizer state
  kRelease,        // ends the lease of writes[0]; in test mode, fills it with NaN
  kAwait,          // the caller waits until the reads are ready
};
constexpr auto enum_names(Action /*tag*/) {
  return std::array{"fetch",      "gather",   "clear",  "forward", "loss",    "recompute",
                    "backward",   "swap out", "drop",   "reserve", "swap in", "reduce-scatter",
                    "accumulate", "store",    "update", "release", "await"};
}

struct Operation {
  Action action = Action::kAwait;
  Queue queue = Queue::kCompute;
  std::vector<Place> reads;
  std::vector<Place> writes;
  int unit = -1;
  int block = -1;
  int micro_batch = -1;                  // within the sweep
  bool add = false;                      // kAccumulate: to what earlier sweeps left
  Job::Sites sites = Job::Sites::kHost;  // kUpdate

  std::string label(const ModelLayout& model) const;  // "gather layer 3"
};

using Schedule = std::vector<Operation>;

// All that a run needs. A step is sweep(0) to sweep(sweeps - 1), then `finish`; then the ranks
// agree on the norm; then, with no overlap, `drain`.
class Schedules {
 public:
  Schedules(const ModelLayout& model, const Plan& plan, int rank);

  const Schedule& sweep(int index) const;

  Schedule finish;      // queues the updates that wait for the norm, and awaits its parts
  Schedule drain;       // awaits every update
  Schedule evaluation;  // one sweep, forward only
  Schedule shadow;      // likewise, with the shadow weights of the units that have them

 private:
  int sweeps_;
  Schedule first_;
  Schedule middle_;
  Schedule last_;
};

}  // namespace sluice::plan
