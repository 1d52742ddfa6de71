#include "src/engine/storage.h"

#include <array>

namespace sluice::engine {
namespace {

std::vector<int64_t> ends_on_host(const std::vector<plan::Allocation>& allocations) {
  std::vector<int64_t> ends{0};
  for (const auto& [place, tier] : allocations) {
    if (tier == Tier::kHost) ends.push_back(ends.back() + footprint(place.end()));
  }
  return ends;
}

}  // namespace

Storage::Storage(const std::vector<plan::Allocation>& allocations, Device& device,
                 const std::vector<std::string>& nvme_paths, const IoFeatures& io, int threads)
    : bytes_(plan::total_bytes(allocations)),
      disk_(bytes_[Tier::kNvme] > 0
                ? std::make_unique<SwapStore>(nvme_paths, bytes_[Tier::kNvme], io)
                : nullptr),
      device_(device, Tier::kDevice, bytes_[Tier::kDevice], threads),
      host_(device, Tier::kHost, bytes_[Tier::kHost], threads, ends_on_host(allocations)) {
  const std::array tiers{device_.extent(), host_.extent(), disk_ ? disk_->extent() : Extent()};
  plan::TierBytes used;
  for (const auto& [place, tier] : allocations) {
    extents_[{place.space, place.id}] =
        tiers.at(static_cast<size_t>(tier)).view(DType::kByte, place.end(), used[tier]);
    used[tier] += footprint(place.end());
  }
}

Extent Storage::operator[](const plan::Place& place) const {
  if (place.elements == 0) return {};
  return whole(place.space, place.id).view(place.dtype, place.elements, place.offset);
}

Extent Storage::whole(plan::Space space, int id) const {
  const auto found = extents_.find({space, id});
  return found == extents_.end() ? Extent() : found->second;
}

}  // namespace sluice::engine
