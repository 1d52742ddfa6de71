#pragma once

#include <memory>

#include "sluice/dist/world.h"
#include "src/plan/mesh.h"

namespace sluice::engine {

// A rank's communicators on the device's memory, for each way in which a mesh groups the ranks.
// Making them is collective. The last three are null where there is no such group.
struct Groups {
  Groups(World& world, Device& device, plan::Mesh mesh, int expert_parallel)
      : all(world.connect(device)),
        shards(mesh.replicas > 1 ? world.connect(device, {mesh.shards}) : all) {
    if (mesh.replicas > 1) replicas = world.connect(device, {mesh.replicas, mesh.shards});
    if (expert_parallel == 1) return;
    same_experts = world.connect(device, {mesh.shards / expert_parallel});
    other_experts = world.connect(device, {expert_parallel, same_experts->size()});
  }

  std::shared_ptr<Communicator> all;
  std::shared_ptr<Communicator> shards;         // of one copy of the state
  std::shared_ptr<Communicator> replicas;       // of this rank's shard
  std::shared_ptr<Communicator> same_experts;   // whose shards make this rank's part of the experts
  std::shared_ptr<Communicator> other_experts;  // one for each part, with which it trades tokens
};

}  // namespace sluice::engine
