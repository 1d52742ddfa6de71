// Every byte that a plan takes, with a name and a tier.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "sluice/core/buffer.h"
#include "src/plan/plan.h"

namespace sluice::plan {

// The kinds of allocation. An `id` tells those of one kind apart.
enum class Space : uint8_t {
  kWeights,  // this and the next eight: a shard; the id is the unit
  kGradients,
  kRemainders,
  kFirstMoments,
  kSecondMoments,
  kFirstScales,
  kSecondScales,
  kShadow,
  kShadowRemainders,
  kWorkspace,     // gathered weights and whole gradients, while they are in use
  kSquaredNorms,  // an fp64 a unit, for the norm; this and the next two: the id is the tier
  kUpdateStaging,
  kTransferStaging,
  kHostSwap,  // this and the next two: the id is the block
  kNvmeSwap,
  kSaved,         // stands for LibTorch's tensors, with a byte for each micro-batch
  kWholeWeights,  // this and the next: LibTorch's tensor that hooks use for a unit, which is the id
  kWholeGradient,
};

constexpr bool holds_moments(Space space) {
  return space == Space::kFirstMoments || space == Space::kSecondMoments ||
         space == Space::kFirstScales || space == Space::kSecondScales;
}
constexpr bool holds_optimizer_state(Space space) {
  return space == Space::kRemainders || holds_moments(space);
}
constexpr bool holds_shadow(Space space) {
  return space == Space::kShadow || space == Space::kShadowRemainders;
}

// A range of one allocation: an address that is known before any memory is taken.
struct Place {
  Space space = Space::kWorkspace;
  int id = 0;
  int64_t offset = 0;  // bytes
  int64_t elements = 0;
  DType dtype = DType::kByte;
  int unit = -1;  // whose weights or gradient it holds, if any

  int64_t end() const { return offset + (elements * size_of(dtype)); }
  Place slice(int64_t first, int64_t count) const {
    return {space, id, offset + (first * size_of(dtype)), count, dtype, unit};
  }
};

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
// What a micro-batch's entries with the policy kHost or kNvme take there. Each tensor starts on a
// page, and a sweep's micro-batches lie end to end.
int64_t swap_slot_bytes(const ModelLayout& model, const ActivationPlan& activations,
                        StashPolicy policy, int block, int64_t tokens);
// A block's room for those, in any sweep.
Place swap_place(const ModelLayout& model, const Plan& plan, StashPolicy policy, int block);

// The predicted peak of LibTorch's tensors on the device: activations and temporaries.
int64_t predict_tensor_bytes(const ModelLayout& model, const Plan& plan);
// The same, if all sweeps followed `activations`.
int64_t predict_tensor_bytes(const ModelLayout& model, const Plan& plan,
                             const ActivationPlan& activations);
// Parts of that in generation: the keys and values of one sequence of the full length, the pages of
// the whole cache, the tensors of decoding's CUDA graphs, and all weights.
int64_t cache_bytes(const ModelLayout& model);
int64_t cache_pages(const ModelLayout& model, const Plan& plan);
int64_t graph_pool_bytes(const ModelLayout& model, const Plan& plan);
int64_t weight_bytes(const ModelLayout& model);
// The most that one block takes for a pass over `tokens` of prompts.
int64_t prefill_bytes(const ModelLayout& model, int64_t tokens);
// The allocations and the tensors together.
TierBytes predict_bytes(const ModelLayout& model, const Plan& plan);

// Rows of bytes by tier, for people.
std::string memory_table(const ModelLayout& model, const Plan& plan, const TierBytes& budgets);

}  // namespace sluice::plan
