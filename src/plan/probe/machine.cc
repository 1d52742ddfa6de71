#include "src/plan/probe/machine.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "core/host.h"
#include "sluice/core/log.h"
#include "sluice/offload/swap_store.h"

namespace sluice::plan {
namespace {

// What a rank's libraries and data still take once training starts.
constexpr int64_t kHostReservePerRank = 256 * kMiB;

// Kernels load, and NCCL connects, at their first use. Between a node's GPUs it takes many
// channels, and for an all-to-all more for each peer.
int64_t gpu_reserve(int ranks_per_node, int all_to_all_ranks) {
  return (ranks_per_node > 1 ? 2 * kGiB : kGiB) +
         ((std::min(all_to_all_ranks, ranks_per_node) - 1) * kGiB / 2);
}

// To four significant bits, so that the plan does not change with every page that is freed.
int64_t rounded_down(int64_t bytes) {
  int64_t step = 1;
  while (step * 32 <= bytes) step *= 2;
  return std::max<int64_t>(0, bytes / step * step);
}

// A rank's share of what this node has free.
TierBytes free_bytes(const Device* gpu, int ranks_per_node, int all_to_all_ranks,
                     const MemoryConfig& memory) {
  TierBytes bytes;
  bytes[Tier::kHost] =
      rounded_down((available_host_bytes() / 20 * 19 / ranks_per_node) - kHostReservePerRank);
  bytes[Tier::kDevice] = gpu != nullptr
                             ? (gpu->free_bytes() - gpu_reserve(ranks_per_node, all_to_all_ranks)) /
                                   (256 * kMiB) * (256 * kMiB)
                             : bytes[Tier::kHost] / 4 * 3;
  bytes[Tier::kDevice] = std::max<int64_t>(0, bytes[Tier::kDevice]);
  bytes[Tier::kNvme] =
      (swap_capacity(memory.nvme_paths) / ranks_per_node) -
      (std::ssize(memory.nvme_paths) * SwapStore::kStripeBytes);  // files end on whole stripes
  bytes[Tier::kNvme] = std::max<int64_t>(0, bytes[Tier::kNvme]);
  return bytes;
}

TierBytes with_budgets(TierBytes bytes, int ranks_per_node, const MemoryConfig& memory) {
  if (memory.device_budget) bytes[Tier::kDevice] = *memory.device_budget;
  if (memory.host_budget) bytes[Tier::kHost] = *memory.host_budget / ranks_per_node;
  return bytes;
}

}  // namespace

Machine probe_machine(World& world, const Device& device, const MemoryConfig& memory,
                      int all_to_all_ranks) {
  const bool gpu = device.kind() == DeviceKind::kCuda;
  TierBytes free;
  world.together([&] {
    free = free_bytes(gpu ? &device : nullptr, world.local_size(), all_to_all_ranks, memory);
  });

  const auto over_ranks = [&](auto own) {
    // The least is the greatest of the negatives.
    std::array bounds{-static_cast<double>(own), static_cast<double>(own)};
    world.all_reduce(bounds, Reduction::kMax);
    using Value = decltype(own);
    return std::ranges::min_max_result<Value>{static_cast<Value>(-bounds[0]),
                                              static_cast<Value>(bounds[1])};
  };
  for (const Tier tier : kTiers) free[tier] = over_ranks(free[tier]).min;
  const auto [fewest, most] = over_ranks(world.local_size());
  const bool are_consecutive =
      over_ranks(world.local_rank() == world.rank() % world.local_size()).min;

  Machine machine{.device = device.kind(),
                  .ranks = world.size(),
                  .ranks_per_node = most,
                  .threads = over_ranks(world.threads()).min,
                  .has_even_nodes = fewest == most && are_consecutive};
  machine.budgets = with_budgets(free, machine.ranks_per_node, memory);
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    if (machine.budgets[tier] <= free[tier]) continue;
    log::warning("memory.", name_of(tier), "_budget gives each rank ",
                 format_bytes(machine.budgets[tier]), ", but the plan keeps to the ",
                 format_bytes(free[tier]), " that are free");
    machine.budgets[tier] = free[tier];
  }
  machine.swap_in_memory = over_ranks(swap_share_in_memory(memory.nvme_paths)).max;
  if (!gpu || machine.swap_in_memory > 0) machine.shared_memory = free[Tier::kHost];

  const std::string rates = world.on_first_rank(
      [&] { return to_text(Rates::of_this_host(machine.device, machine.threads).to_json()); });
  machine.rates.read(Json::parse(rates), "rank 0's rates");
  return machine;
}

Machine assume_machine(const Cluster& cluster, const MemoryConfig& memory) {
  Machine machine{.device = cluster.device,
                  .ranks = cluster.ranks,
                  .ranks_per_node = narrow<int>(ceil_div(cluster.ranks, cluster.nodes)),
                  .has_even_nodes = cluster.ranks % cluster.nodes == 0};
  if (const Gpu* card = cluster.gpu) {
    constexpr int64_t kContextBytes = kGiB / 2;  // CUDA's own
    TierBytes free = free_bytes(nullptr, machine.ranks_per_node, cluster.all_to_all_ranks, memory);
    free[Tier::kDevice] = static_cast<int64_t>(card->memory_gib * kGiB) - kContextBytes -
                          gpu_reserve(machine.ranks_per_node, cluster.all_to_all_ranks);
    free[Tier::kHost] = (card->host_gib * kGiB / 20 * 19) - kHostReservePerRank;
    machine.threads = card->cores;
    machine.budgets = with_budgets(free, machine.ranks_per_node, memory);
    machine.has_whole_card = !memory.device_budget;
    machine.rates = card->rates();
    return machine;
  }
  machine.threads = std::max(1, cluster.threads_per_node / machine.ranks_per_node);
  machine.rates = Rates::of_this_host(machine.device, machine.threads);

  std::unique_ptr<Device> gpu;
  if (cluster.device == DeviceKind::kCuda && !memory.device_budget) {
    if (Device::count_gpus() == 0) {
      throw InputError("there is no GPU here to measure. Name one, as in --gpu h100, or give ",
                       "its memory, as in memory.device_budget=78GiB");
    }
    gpu = Device::open(DeviceKind::kCuda);
  }
  const TierBytes free =
      free_bytes(gpu.get(), machine.ranks_per_node, cluster.all_to_all_ranks, memory);
  machine.budgets = with_budgets(free, machine.ranks_per_node, memory);
  if (cluster.device == DeviceKind::kCpu && !memory.device_budget && !memory.host_budget) {
    machine.shared_memory = free[Tier::kHost];
  }
  return machine;
}

}  // namespace sluice::plan
