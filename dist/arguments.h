// The rules for a collective's arguments. Every Communicator checks them alike, so that a call
// that is wrong for NCCL fails with one rank on a CPU too.
#pragma once

#include "sluice/core/buffer.h"
#include "sluice/dist/communicator.h"

namespace sluice {

// `shard` is as long as one rank's slice of `whole`, and is this rank's slice or lies outside.
void check_shard(const Communicator& group, Buffer whole, Buffer shard);
void check_reducible(Buffer values);
void check_root(const Communicator& group, int root);
void check_all_to_all(const Communicator& group, Buffer to, Buffer from, int subgroup_size);

}  // namespace sluice
