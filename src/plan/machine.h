#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "src/plan/memory.h"
#include "src/plan/rates.h"

namespace sluice {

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

  bool spans_nodes() const { return ranks > ranks_per_node; }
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

}  // namespace sluice
