// The hardware as the planner sees it: its size, its budgets and its rates.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <optional>
#include <string>

#include "sluice/core/json.h"
#include "sluice/core/stream.h"
#include "src/plan/memory.h"

namespace sluice::plan {

// How fast a machine is, each in units a second. Of the result, they can change only the last
// bits, by the choice of a mesh.
struct Rates {
  // Typical of an H100 node, or of a CPU with `threads` cores.
  static Rates built_in(DeviceKind device, int threads);
  // Those, overlaid with what `sluice doctor` saved on this host.
  static Rates of_this_host(DeviceKind device, int threads);
  static std::filesystem::path file(DeviceKind device);

  void read(const Json& object, const std::string& source);
  Json to_json() const;

  double gemm_flops = 0;
  double attention_flops = 0;
  double device_bytes = 0;       // the device's own memory, reads and writes together
  double link_bytes = 0;         // between host and device, each way while both are busy
  double update_per_thread = 0;  // parameters
  double update_per_node = 0;    // parameters, where the host's memory limits
  double disk_read_bytes = 0;    // of a node
  double disk_write_bytes = 0;
  // Into each rank, while all are busy: from its own node, and from the others.
  double node_collective_bytes = 0;
  double network_bytes = 0;
};

// What the planner knows of the hardware. It need not be the hardware at hand.
struct Machine {
  DeviceKind device = DeviceKind::kCpu;
  int ranks = 1;
  int ranks_per_node = 1;
  int threads = 1;    // of a rank
  TierBytes budgets;  // of a rank
  // The host's tier comes out of this much memory, together with the device's if that is the CPU,
  // and with the share of the disk's that is on tmpfs.
  std::optional<int64_t> shared_memory;
  double swap_in_memory = 0;
  Rates rates;
  bool has_even_nodes = true;   // each has equally many ranks, and those are consecutive
  bool has_whole_card = false;  // so that no larger device budget can be had

  bool spans_nodes() const { return ranks > ranks_per_node; }
  // Of a group whose `size` members are `stride` ranks apart, as many as always share a node.
  int members_on_a_node(int size, int stride = 1) const {
    if (!spans_nodes()) return size;
    if (!has_even_nodes || ranks_per_node % stride != 0) return 1;
    return std::gcd(size, ranks_per_node / stride);
  }
  // What `tier` can have, given what the others take of `bytes`.
  int64_t room(Tier tier, const TierBytes& bytes) const {
    if (tier != Tier::kHost || !shared_memory) return budgets[tier];
    const int64_t others =
        (device == DeviceKind::kCpu ? bytes[Tier::kDevice] : 0) +
        static_cast<int64_t>(swap_in_memory * static_cast<double>(bytes[Tier::kNvme]));
    return std::clamp<int64_t>(*shared_memory - others, 0, budgets[tier]);
  }
  bool holds(const TierBytes& bytes) const {
    return std::ranges::all_of(kTiers, [&](Tier tier) { return bytes[tier] <= room(tier, bytes); });
  }
};

}  // namespace sluice::plan
