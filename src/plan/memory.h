// Every byte that a plan takes, with a name and a tier.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "src/plan/place.h"
#include "src/plan/plan.h"

namespace sluice {

class TierBytes {
 public:
  int64_t& operator[](Tier tier) { return bytes_.at(static_cast<size_t>(tier)); }
  int64_t operator[](Tier tier) const { return bytes_.at(static_cast<size_t>(tier)); }
  Json to_json() const;

 private:
  std::array<int64_t, kTiers.size()> bytes_{};
};

struct Allocation {
  Place place;
  Tier tier = Tier::kDevice;
};

// What the engine takes at the start and keeps. It allocates this very list.
std::vector<Allocation> list_allocations(const ModelLayout& model, const Plan& plan);
TierBytes total_bytes(const std::vector<Allocation>& allocations);

// What an update writes.
inline constexpr std::array kUpdatedSpaces{Space::kWeights,      Space::kRemainders,
                                           Space::kFirstMoments, Space::kSecondMoments,
                                           Space::kFirstScales,  Space::kSecondScales};

// One of a unit's shards. It is empty if the model has no use for it, as a frozen unit has for none
// but its weights.
Place shard_place(const ModelLayout& model, const Plan& plan, Space space, int unit);
// Of a unit's shards of optimizer state: what an update writes besides the weights.
int64_t state_bytes(const ModelLayout& model, const Plan& plan, int unit);
// The cell that collects the squared norm of a unit's gradient, on the device or on the host.
Place squared_norm_place(Tier tier, int unit);
// Where a micro-batch's entries with the policy kHost or kNvme go. Each tensor starts on a page.
Place swap_place(const ModelLayout& model, const Plan& plan, StashPolicy policy, int block,
                 int micro_batch);

// The predicted peak of LibTorch's tensors on the device: activations and temporaries.
int64_t predict_tensor_bytes(const ModelLayout& model, const Plan& plan);
// The part of that which one sequence's keys and values take in generation.
int64_t cache_bytes(const ModelLayout& model);
// The allocations and the tensors together.
TierBytes predict_bytes(const ModelLayout& model, const Plan& plan);

}  // namespace sluice
