#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/offload/arena.h"
#include "sluice/offload/swap_store.h"
#include "src/plan/memory.h"

namespace sluice::engine {

// One rank's memory on all three tiers: the plan's allocations, zeroed, and nothing else.
class Storage {
 public:
  Storage(const std::vector<plan::Allocation>& allocations, Device& device,
          const std::vector<std::string>& nvme_paths, const IoFeatures& io, int threads);

  // Empty for a place that the plan has no use for.
  Extent operator[](const plan::Place& place) const;
  Extent whole(plan::Space space, int id) const;
  // Operations that are submitted from now on find `place` in `memory`, which is the caller's.
  void lend(const plan::Place& place, Buffer memory) {
    extents_[{place.space, place.id}] = {Tier::kDevice, memory};
  }

  const plan::TierBytes& bytes() const { return bytes_; }
  SwapStore* swap_store() const { return disk_.get(); }  // null if nothing is on disk

 private:
  plan::TierBytes bytes_;
  std::unique_ptr<SwapStore> disk_;
  Arena device_;
  Arena host_;
  std::map<std::pair<plan::Space, int>, Extent> extents_;
};

}  // namespace sluice::engine
