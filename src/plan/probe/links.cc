#include "src/plan/probe/links.h"

#include <algorithm>
#include <vector>

#include "sluice/core/event.h"
#include "sluice/offload/arena.h"
#include "src/plan/mesh.h"

namespace sluice::plan {

// The size grows until it takes so long that latency does not show. The figure is then for a train
// of collectives, as in a step, since a single one is at the mercy of a lost packet.
double measure_collective(World& world, Device& device, Communicator& group,
                          const Collective& collective) {
  constexpr double kLongEnough = 0.04;
  constexpr int kTrain = 8;
  const int64_t bytes = (device.kind() == DeviceKind::kCuda ? 256 : 32) * kMiB;
  const Arena arena(device, Tier::kDevice, bytes);
  const Buffer memory = arena.extent().memory().view(DType::kFp32, bytes / size_of(DType::kFp32));
  const int64_t most = memory.elements / group.size();
  for (int64_t each = std::min(most, 4 * kKiB);; each = std::min(most, 4 * each)) {
    const Buffer whole = memory.slice(0, each * group.size());
    const Buffer own = whole.slice(each * group.rank(), each);
    const auto mean_seconds = [&](int count) {
      const double began = seconds_now();
      for (int i = 0; i < count; ++i) collective(group, whole, own).wait();
      double seconds = (seconds_now() - began) / count;
      world.all_reduce({&seconds, 1}, Reduction::kMax);
      return seconds;
    };
    mean_seconds(1);  // NCCL connects for each size that it has not seen, and the ranks get in step
    if (mean_seconds(1) >= kLongEnough || each == most)
      return static_cast<double>(whole.bytes() - own.bytes()) / mean_seconds(kTrain);
  }
}

Rates with_measured_links(World& world, Device& device, const Machine& machine) {
  const auto gather_rate = [&](const std::vector<int>& members) {
    return measure_collective(world, device, *world.connect(device, members),
                              &Communicator::all_gather);
  };
  Rates rates = machine.rates;
  const int local = machine.members_on_a_node(machine.ranks);
  const Mesh nodes{local, machine.ranks / local};
  if (nodes.shards > 1) rates.node_collective_bytes = gather_rate(nodes.copy_with(world.rank()));
  if (nodes.replicas > 1) rates.network_bytes = gather_rate(nodes.replicas_with(world.rank()));
  return rates;
}

}  // namespace sluice::plan
