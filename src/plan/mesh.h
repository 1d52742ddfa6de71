#pragma once

namespace sluice::plan {

inline constexpr int kMaxRanks = 1 << 16;

// How a job's ranks hold the state. Each `shards` consecutive ranks have one copy of it, and the
// copies are replicas. So weights are gathered within a copy, and a step's gradient is summed over
// the replicas only once.
struct Mesh {
  int shards = 1;
  int replicas = 1;

  int ranks() const { return shards * replicas; }
  int shard_of(int rank) const { return rank % shards; }
  int replica_of(int rank) const { return rank / shards; }
};

}  // namespace sluice::plan
