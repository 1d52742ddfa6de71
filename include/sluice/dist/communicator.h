#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "sluice/core/buffer.h"
#include "sluice/core/stream.h"

namespace sluice {

enum class Reduction : uint8_t { kSum, kMax };

// Collectives over a group of ranks, on memory of the kind that its stream works on.
//
// Every call is asynchronous: it is queued on stream(), and the event it returns is done when the
// result is in place. Make stream() wait for whatever produces the inputs, and keep the buffers
// alive until then. All ranks must make the same calls, with the same sizes, in the same order,
// and from one thread at a time.
//
// Moving collectives take any dtype; reducing ones take fp32, fp64, int32 and int64. A reduction
// gives the same bits whenever the ranks, sizes and inputs are the same, and for NCCL the links
// between the GPUs.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual Stream& stream() = 0;

  // `whole` becomes every rank's `shard`, in rank order. `shard` may be this rank's slice of it.
  virtual Event all_gather(Buffer whole, Buffer shard) = 0;
  // `shard` becomes the sum of this rank's slice of every rank's `whole`, and may be that slice.
  virtual Event reduce_scatter(Buffer shard, Buffer whole) = 0;
  // In place. Every rank gets the same bits.
  virtual Event all_reduce(Buffer values, Reduction reduction) = 0;
  // In place.
  virtual Event broadcast(Buffer values, int root) = 0;
  // Uneven: `to[r]` becomes rank r's `from[rank()]`, which must be as long. Any may be empty, and
  // only ranks that have something for each other need agree on the call.
  virtual Event exchange(std::span<const Buffer> to, std::span<const Buffer> from) = 0;
  // Within a subgroup, as sequence parallelism needs: the ranks divide into consecutive subgroups
  // of `team` ranks, which may be size(). Slice m of `to` becomes this rank's slice of member m's
  // `from`. The two must not overlap. Only a subgroup's members need agree on these calls.
  Event all_to_all(Buffer to, Buffer from, int team);

  // For a watchdog, so these two are thread safe and never block.

  // How many collectives of the whole group this rank has come to. When ranks hang, they wait for
  // the one with fewest.
  virtual int64_t joined() const { return 0; }
  // Throws if the group has failed in the background, where its events would just never be done.
  virtual void check_health() const {}
};

}  // namespace sluice
