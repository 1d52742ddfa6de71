// A plan as a plain list of operations.
//
// An operation names its queue, and the places that it reads and writes. The list means what it
// would mean run one by one, in order. The executor runs the queues side by side, and keeps that
// meaning by making each operation wait for the earlier ones that it conflicts with (hazards.h).
// Ranks' schedules differ in their micro-batches and their slices of a unit, but not in their
// collectives.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "src/plan/memory.h"
#include "src/plan/plan.h"
#include "src/plan/workspace.h"

namespace sluice::plan {

enum class Queue : uint8_t {
  kCompute,
  kToDevice,
  kToHost,
  kCollective,  // among the shards of a copy
  kExperts,     // among those of one part of the experts
  kReplicas,
  kAccumulate,
  kUpdateLanes,  // these two are pipelines, which do not finish their work in order
  kTransferLanes,
};
constexpr auto enum_names(Queue /*tag*/) {
  return std::array{"compute",  "to device",  "to host", "collective",    "experts",
                    "replicas", "accumulate", "update",  "transfer lanes"};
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
  kAllReduce,      // writes[0] becomes the sum of every replica's
  kAccumulate,     // reads[0] into writes[0], and its squared norm into writes[1], if given
  kStore,          // reads[0], a gradient or its squared norm, to writes[0]
  kUpdate,         // from a gradient and its squared norm: writes weights and optimizer state
  kSnapshot,       // copies out the arrays that store one part of a unit's state, for a checkpoint
  kRelease,        // ends the lease of writes[0]; in test mode, fills it with NaN
  kAwait,          // the caller waits until the reads are ready
};
constexpr auto enum_names(Action /*tag*/) {
  return std::array{"fetch",     "gather",         "clear",      "forward",    "loss",
                    "recompute", "backward",       "swap out",   "drop",       "reserve",
                    "swap in",   "reduce-scatter", "all-reduce", "accumulate", "store",
                    "update",    "snapshot",       "release",    "await"};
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

struct SweepKind {
  bool training = true;  // else it goes only forward
  bool first = true;     // of its step, like the next
  bool last = true;
  bool shadow = false;  // it uses the shadow weights of the units that have them
};

// All that a run needs. A step is its sweeps and then `finish`; then the ranks agree on the norm;
// then, with no overlap, `drain`.
class Schedules {
 public:
  // The first two must outlive it.
  Schedules(const ModelLayout& model, const Plan& plan, int rank);  // among all

  // `micro_tokens` has the tokens that this rank holds of each micro-batch. There may be none.
  Schedule sweep(SweepKind kind, std::span<const int64_t> micro_tokens) const;

  // Hooks put their sweeps together from these, as they go. The places are whole units. Weights may
  // be computed with after the second, and a gradient must be complete before the third.
  Schedule begin_acquiring(const Place& whole, bool shadow) const;
  Schedule finish_acquiring(const Place& whole) const;
  Schedule hand_in(const Place& gradient, bool is_first) const;
  Schedule hand_in_nothing(int unit) const;  // for a step in which it has no gradient

  Schedule finish;  // queues the updates that wait for the norm, and awaits its parts
  Schedule drain;   // awaits every update

 private:
  const ModelLayout& model_;
  const Plan& plan_;
  Workspace workspace_;
  int rank_;
};

}  // namespace sluice::plan
