#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "sluice/dist/world.h"
#include "src/plan/mesh.h"

namespace sluice::engine {

// A rank's communicators on the device's memory, for each way in which a mesh groups the ranks.
// Making them is collective. The last three are null where there is no such group.
struct Groups {
  Groups(World& world, Device& device, plan::Mesh mesh) : all(world.connect(device)), shards(all) {
    const int rank = world.rank();
    const std::vector<int> copy = mesh.copy_with(rank);
    if (mesh.replicas > 1 || !std::ranges::is_sorted(copy)) shards = world.connect(device, copy);
    if (mesh.replicas > 1) replicas = world.connect(device, mesh.replicas_with(rank));
    if (mesh.expert_parts == 1) return;
    same_experts = world.connect(device, mesh.same_experts_with(rank));
    other_experts = world.connect(device, mesh.other_experts_with(rank));
  }

  std::shared_ptr<Communicator> all;
  std::shared_ptr<Communicator> shards;         // of one copy of the state
  std::shared_ptr<Communicator> replicas;       // of this rank's shard
  std::shared_ptr<Communicator> same_experts;   // whose shards make this rank's part of the experts
  std::shared_ptr<Communicator> other_experts;  // one for each part, with which it trades tokens
};

}  // namespace sluice::engine
