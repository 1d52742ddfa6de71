// The three back ends of Communicator, and the checks that they share.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/dist/communicator.h"

namespace sluice {

class Transport;

// The rules for a collective's arguments. Every Communicator checks them alike, so that a call
// that is wrong for NCCL fails with one rank on a CPU too.

// `shard` is as long as one rank's slice of `whole`, and is this rank's slice or lies outside.
void check_shard(const Communicator& group, Buffer whole, Buffer shard);
void check_reducible(Buffer values);
void check_root(const Communicator& group, int root);
void check_exchange(const Communicator& group, std::span<const Buffer> to,
                    std::span<const Buffer> from);

// A group of one rank, on any kind of stream. Its collectives are copies.
std::unique_ptr<Communicator> make_solo_communicator(std::unique_ptr<Stream> stream);

// Collectives on host memory, which run on `stream`, a HostStream. All ranks must make their
// communicators in the same order. Each is independent of the others, and must not outlive
// `transport`. `members` are among its ranks.
//
// Sums are taken here, in rank order, so their bits do not depend on the MPI library's algorithms.
std::unique_ptr<Communicator> make_host_communicator(Transport& transport, std::vector<int> members,
                                                     std::unique_ptr<Stream> stream);

// Collectives on the memory of this thread's GPU, which run on `stream`, one of that GPU's. The
// ranks are those of `bootstrap`, a communicator on host memory that only introduces them to each
// other. Collective and blocking. Only in builds with SLUICE_WITH_CUDA.
std::unique_ptr<Communicator> make_nccl_communicator(Communicator& bootstrap,
                                                     std::unique_ptr<Stream> stream);

}  // namespace sluice
