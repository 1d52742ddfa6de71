#pragma once

#include <vector>

namespace sluice::plan {

inline constexpr int kMaxRanks = 1 << 16;

// How a job's ranks hold the state. Each `shards` consecutive ranks have one copy of it, and the
// copies are replicas. So weights are gathered within a copy, and a step's gradient is summed over
// the replicas only once.
//
// Each part of the experts is a run of consecutive shards. The ranks take turns among the parts, so
// that those which trade tokens are neighbours, and so share a node.
struct Mesh {
  int shards = 1;
  int replicas = 1;
  int expert_parts = 1;

  int ranks() const { return shards * replicas; }
  int shards_of_part() const { return shards / expert_parts; }

  int replica_of(int rank) const { return rank / shards; }
  int part_of(int rank) const { return rank % expert_parts; }
  int shard_of(int rank) const {
    return (part_of(rank) * shards_of_part()) + (rank % shards / expert_parts);
  }
  int rank_of(int replica, int shard) const {
    return (replica * shards) + (shard % shards_of_part() * expert_parts) +
           (shard / shards_of_part());
  }

  // The groups that `rank` is in, each in the order of its shards.
  std::vector<int> copy_with(int rank) const { return group_with(rank, shards, 1); }
  std::vector<int> replicas_with(int rank) const { return group_with(rank, replicas, shards); }
  std::vector<int> same_experts_with(int rank) const {
    return group_with(rank, shards_of_part(), 1);
  }
  std::vector<int> other_experts_with(int rank) const {
    return group_with(rank, expert_parts, shards_of_part());
  }

 private:
  // Its members' shards are `stride` apart, counting on from each copy to the next.
  std::vector<int> group_with(int rank, int size, int stride) const {
    const int own = (replica_of(rank) * shards) + shard_of(rank);
    std::vector<int> members;
    for (int at = own - (own / stride % size * stride); std::ssize(members) < size; at += stride)
      members.push_back(rank_of(at / shards, at % shards));
    return members;
  }
};

}  // namespace sluice::plan
