#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/core/numeric.h"
#include "sluice/offload/extent.h"

namespace sluice {

// One zeroed allocation of exactly the planned size, on the device or pinned on the host. It is
// taken whole at the start, so a run that starts has the memory to finish.
class Arena {
 public:
  // NVIDIA's drivers fail to pin 512 GiB at once.
  static constexpr int64_t kMaxPinnedBytes = 256 * kGiB;

  // `threads` fault the host's pages in, which is several times faster than pinning does it.
  //
  // Host memory is pinned in pieces of up to `max_pinned` bytes, as far as `seams` allow. Those are
  // offsets of whole pages, in order, that no copy ever crosses: CUDA cannot copy from two pieces.
  Arena(Device& device, Tier tier, int64_t bytes, int threads = 1,
        std::span<const int64_t> seams = {}, int64_t max_pinned = kMaxPinnedBytes);

  // All of it. Its owner divides it up.
  Extent extent() const { return extent_; }

 private:
  MemoryHandle memory_;
  std::vector<MemoryHandle> pins_;  // go before the memory does
  Extent extent_;
};

}  // namespace sluice
