#include "src/plan/memory.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>
#include <span>
#include <sstream>

#include <nlohmann/json.hpp>

#include "src/optim/state.h"
#include "src/plan/workspace.h"

namespace sluice::plan {
namespace {

// cuBLAS's and cuDNN's workspaces, and the caching allocator's part-filled pages. An allocator that
// meets its cap gives back all that it has cached, so too little here slows every step.
constexpr int64_t kCudaAllowance = 384 * kMiB;
// The graphs' own part-filled pages, and the splits of their attention.
constexpr int64_t kGraphAllowance = 128 * kMiB;
// A micro-batch's tokens, targets, positions, ids, and which of them are trained.
constexpr int64_t kBatchBytesPerToken = 28;
// The caching allocator holds this much more than its tensors, in the gaps between them.
constexpr int64_t kCudaSlackPercent = 2;

// Transposed fp8 codes are padded.
int64_t padded(const ModelLayout& model, int64_t tokens) {
  return round_up(tokens, model.fp8 ? kFp8Alignment : 1);
}

SweepSize padded(const ModelLayout& model, SweepSize size) {
  const int64_t largest = padded(model, size.micro_tokens);
  const int64_t padding = size.micro_batches * (padded(model, 1) - 1);
  return {size.micro_batches, largest,
          std::min(size.micro_batches * largest, size.tokens + padding)};
}

// Of the block's entries for which `counts` holds of the policy.
template <class Predicate>
int64_t saved_bytes_per_token(const BlockLayout& block, std::span<const StashPolicy> policies,
                              Predicate counts) {
  int64_t bytes = 0;
  for (size_t entry = 0; entry < policies.size(); ++entry) {
    if (counts(policies[entry])) bytes += block.saved[entry].bytes_per_token;
  }
  return bytes;
}

bool is_companion(Space space) {
  return space == Space::kRemainders || space == Space::kFirstScales ||
         space == Space::kSecondScales || space == Space::kShadowRemainders;
}

bool has_shard(const ModelLayout& model, Space space, int unit) {
  if (model.units[unit].frozen()) return space == Space::kWeights;
  if (space == Space::kShadow) return model.shadow != ShadowWeights::kNone;
  return space != Space::kShadowRemainders || model.shadow == ShadowWeights::kMixed;
}

// What stops growing with a micro-batch's tokens.
int64_t bounded_bytes(const BlockLayout& block, int64_t tokens) {
  return std::max(std::min(tokens, block.slice_tokens) * block.slice_bytes_per_token,
                  block.matrix_bytes);
}

// The peak comes in some block's backward, at its first micro-batch. The saved activations of that
// block and of all before it are held then, and so is every micro-batch's hidden state or its
// gradient.
int64_t training_bytes(const ModelLayout& model, const Plan& plan,
                       const ActivationPlan& activations) {
  const auto is_kept = [](StashPolicy policy) { return policy == StashPolicy::kKeep; };
  const auto is_swapped = [](StashPolicy policy) { return policy >= StashPolicy::kHost; };
  const auto [micro_batches, micro_tokens, tokens] = padded(model, activations.size);
  int64_t kept = 0;
  int64_t carried = 0;
  int64_t swapped_before = 0;
  int64_t peak = 0;
  for (size_t index = 0; index < model.blocks.size(); ++index) {
    const BlockLayout& block = model.blocks[index];
    const std::vector<StashPolicy>& policies = activations.saved[index];
    const int64_t swapped = saved_bytes_per_token(block, policies, is_swapped);
    kept += saved_bytes_per_token(block, policies, is_kept);
    carried = std::max(carried, block.output_bytes_per_token);
    // The neighbouring micro-batch's entries are on their way in or out.
    const int64_t in_flight = std::max(swapped_before, micro_batches > 1 ? swapped : 0);
    const int64_t restored = saved_bytes_per_token(block, policies, std::not_fn(is_kept));
    const int64_t at_work = carried + restored + in_flight + block.scratch_bytes_per_token;
    peak = std::max(peak, ((kept + carried) * tokens) + (at_work * micro_tokens) +
                              bounded_bytes(block, micro_tokens));
    swapped_before = swapped;
  }
  return peak + (plan.data.bounds.back().tokens * kBatchBytesPerToken);
}

std::span<const BlockLayout> below_head(const ModelLayout& model) {
  return std::span(model.blocks).first(model.blocks.size() - 1);
}

// A block's, on one micro-batch whose entries are not kept.
int64_t forward_bytes(const BlockLayout& block, int64_t tokens) {
  int64_t per_token = block.output_bytes_per_token + block.scratch_bytes_per_token;
  for (const SavedEntry& entry : block.saved) per_token += entry.bytes_per_token;
  return (per_token * tokens) + bounded_bytes(block, tokens);
}

// Every micro-batch's hidden state, and one block's forward.
int64_t evaluation_bytes(const ModelLayout& model, const Plan& plan) {
  if (!plan.data.evaluation) return 0;
  const SweepSize size = padded(model, plan.split.sweep_in(*plan.data.evaluation, model));
  int64_t carried = 0;
  int64_t peak = 0;
  for (const BlockLayout& block : model.blocks) {
    carried = std::max(carried, block.output_bytes_per_token);
    peak = std::max(peak, (carried * size.tokens) + forward_bytes(block, size.micro_tokens));
  }
  return peak + (plan.data.evaluation->tokens * kBatchBytesPerToken);
}

// Under hooks: the whole weights of a block that is in use, of the next and of one that is tied to
// others, and as many gradients. Autograd's own for a block come before those are added up.
int64_t whole_unit_bytes(const ModelLayout& model, const Plan& plan) {
  constexpr size_t kBlocksAtOnce = 3;
  std::vector<int64_t> by_block;
  int64_t autograds = 0;
  for (const BlockLayout& block : model.blocks) {
    int64_t& bytes = by_block.emplace_back();
    for (const int unit : block.units) {
      const int64_t weights =
          plan.mesh.shards * shard_place(model, plan, Space::kWeights, unit).end();
      const int64_t gradient =
          plan.mesh.shards * shard_place(model, plan, Space::kGradients, unit).end();
      bytes += (plan.computes_in_place(unit) ? 0 : weights) + gradient;
      if (gradient > 0) autograds = std::max(autograds, weights);
    }
  }
  std::ranges::sort(by_block, std::greater<>());
  by_block.resize(kBlocksAtOnce);
  return std::accumulate(by_block.begin(), by_block.end(), autograds);
}

// The cache, the gathered weights, what decoding keeps for itself, and a pass over prompts: one
// block's forward with its keys and values out of their pages, or the head's sampling.
int64_t generation_bytes(const ModelLayout& model, const Plan& plan) {
  const auto [sequences, cached, tokens, gathered] = plan.generation;
  if (sequences == 0) return 0;
  const int64_t logits = sequences * model.logit_bytes;
  int64_t bytes = gathered ? logits + graph_pool_bytes(model, plan) : 0;
  for (int unit = 0; gathered && unit < std::ssize(model.units); ++unit) {
    if (plan.computes_in_place(unit)) continue;
    bytes += plan.mesh.shards * shard_place(model, plan, Space::kWeights, unit).end();
  }
  const int64_t cached_tokens = (cache_pages(model, plan) + 1) * kPageTokens;  // one is spare
  int64_t peak = logits + model.sampling_bytes;
  for (const BlockLayout& block : below_head(model)) {
    const int64_t own = cached_tokens * block.cached_bytes_per_token;
    bytes += own;
    peak = std::max(peak, forward_bytes(block, tokens) + own);
  }
  return bytes + peak;
}

}  // namespace

Json TierBytes::to_json() const {
  Json object;
  for (const Tier tier : kTiers) object[std::string(name_of(tier))] = (*this)[tier];
  return object;
}

Place shard_place(const ModelLayout& model, const Plan& plan, Space space, int unit) {
  Place place{space,        unit, 0, model.units.at(unit).shard_elements(plan.mesh.shards),
              DType::kFp32, unit};
  const optim::StatePart weights =
      holds_shadow(space) ? optim::StatePart::kShadow : optim::StatePart::kMaster;
  const optim::StatePart part = holds_moments(space) ? optim::StatePart::kFirstMoment : weights;
  const UnitFormat& format = model.units[unit].format;
  const optim::StoredTypes types =
      optim::stored_types(part, format.state.value_or(StateFormat::kFp32), format.stored_type());
  place.elements = format.stored_elements(place.elements);
  place.dtype = space == Space::kGradients ? plan.gradient_type(model) : types.values;
  if (is_companion(space)) {
    place.dtype = types.companion.value_or(DType::kByte);
    place.elements = types.companion ? place.elements / types.group : 0;
  }
  if (!has_shard(model, space, unit)) place.elements = 0;
  return place;
}

int64_t state_bytes(const ModelLayout& model, const Plan& plan, int unit) {
  int64_t bytes = 0;
  for (const Space space : kUpdatedSpaces) {
    if (space != Space::kWeights) bytes += shard_place(model, plan, space, unit).end();
  }
  return bytes;
}

Place squared_norm_place(Tier tier, int unit) {
  return {Space::kSquaredNorms, static_cast<int>(tier), unit * size_of(DType::kFp64), 1,
          DType::kFp64};
}

int64_t swap_slot_bytes(const ModelLayout& model, const ActivationPlan& activations,
                        StashPolicy policy, int block, int64_t tokens) {
  int64_t bytes = 0;
  for (size_t entry = 0; entry < activations.saved[block].size(); ++entry) {
    if (activations.saved[block][entry] != policy) continue;
    const SavedEntry& swapped = model.blocks[block].saved[entry];
    bytes += footprint(swapped.bytes_per_token * padded(model, tokens)) +
             ((swapped.tensors - 1) * kPageBytes);
  }
  return bytes;
}

Place swap_place(const ModelLayout& model, const Plan& plan, StashPolicy policy, int block) {
  int64_t bytes = 0;
  for (const ActivationPlan& activations : plan.activations) {
    const auto slot = [&](int64_t tokens) {
      return swap_slot_bytes(model, activations, policy, block, tokens);
    };
    // Padding adds less to a slot than two slots of one token take.
    const auto [micro_batches, micro_tokens, tokens] = activations.size;
    bytes = std::max(bytes, std::min(micro_batches * slot(micro_tokens),
                                     slot(tokens) + (2 * micro_batches * slot(1))));
  }
  return {policy == StashPolicy::kHost ? Space::kHostSwap : Space::kNvmeSwap, block, 0, bytes};
}

std::vector<Allocation> list_allocations(const ModelLayout& model, const Plan& plan) {
  std::vector<Allocation> all;
  const auto add = [&](const Place& place, Tier tier) {
    if (place.elements > 0) all.push_back({place, tier});
  };
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    const auto [weights, gradients, optimizer] = plan.units[unit];
    add(shard_place(model, plan, Space::kWeights, unit), weights);
    add(shard_place(model, plan, Space::kShadow, unit), weights);
    if (plan.stores_gradients()) add(shard_place(model, plan, Space::kGradients, unit), gradients);
    for (const Space space : std::span(kUpdatedSpaces).subspan(1)) {
      add(shard_place(model, plan, space, unit), optimizer);
    }
    add(shard_place(model, plan, Space::kShadowRemainders, unit), optimizer);
  }
  add({.space = Space::kWorkspace, .elements = Workspace(model, plan).bytes}, Tier::kDevice);
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    const int id = static_cast<int>(tier);
    add(squared_norm_place(tier, 0).slice(0, std::ssize(model.units)), tier);
    add({Space::kUpdateStaging, id, 0, plan.update_lanes.staging_bytes(tier)}, tier);
    add({Space::kTransferStaging, id, 0, plan.transfer_lanes.staging_bytes(tier)}, tier);
  }
  for (int block = 0; block < std::ssize(model.blocks); ++block) {
    for (const StashPolicy policy : {StashPolicy::kHost, StashPolicy::kNvme}) {
      add(swap_place(model, plan, policy, block),
          policy == StashPolicy::kHost ? Tier::kHost : Tier::kNvme);
    }
  }
  return all;
}

TierBytes total_bytes(const std::vector<Allocation>& allocations) {
  TierBytes bytes;
  for (const auto& [place, tier] : allocations) bytes[tier] += footprint(place.end());
  return bytes;
}

int64_t predict_tensor_bytes(const ModelLayout& model, const Plan& plan,
                             const ActivationPlan& activations) {
  const bool trains = !std::ranges::all_of(model.units, &UnitLayout::frozen);
  const int64_t bytes =
      model.constant_bytes + (model.has_hooks
                                  ? whole_unit_bytes(model, plan)
                                  : std::max({trains ? training_bytes(model, plan, activations) : 0,
                                              evaluation_bytes(model, plan),
                                              generation_bytes(model, plan), model.loading_bytes}));
  const bool gpu = plan.device == DeviceKind::kCuda;
  return bytes + (gpu ? (bytes / 100 * kCudaSlackPercent) + kCudaAllowance : 0) +
         (plan.autograd ? plan.autograd->device_bytes : 0);
}

int64_t predict_tensor_bytes(const ModelLayout& model, const Plan& plan) {
  int64_t bytes = 0;
  for (const ActivationPlan& activations : plan.activations) {
    bytes = std::max(bytes, predict_tensor_bytes(model, plan, activations));
  }
  return bytes;
}

int64_t cache_bytes(const ModelLayout& model) {
  int64_t per_token = 0;
  for (const BlockLayout& block : model.blocks) per_token += block.cached_bytes_per_token;
  return per_token * round_up(model.sequence_length, kPageTokens);
}

int64_t prefill_bytes(const ModelLayout& model, int64_t tokens) {
  int64_t bytes = 0;
  for (const BlockLayout& block : below_head(model))
    bytes = std::max(bytes, forward_bytes(block, tokens));
  return bytes;
}

int64_t cache_pages(const ModelLayout& model, const Plan& plan) {
  return plan.generation.cached * ceil_div(model.sequence_length, kPageTokens);
}

int64_t graph_pool_bytes(const ModelLayout& model, const Plan& plan) {
  if (plan.device != DeviceKind::kCuda) return 0;
  // A step of decoding is such a pass, with one token of each sequence.
  return prefill_bytes(model, plan.generation.sequences) + kGraphAllowance;
}

int64_t weight_bytes(const ModelLayout& model) {
  int64_t bytes = 0;
  for (const UnitLayout& unit : model.units)
    bytes += unit.format.stored_elements(unit.elements) * size_of(unit.format.stored_type());
  return bytes;
}

TierBytes predict_bytes(const ModelLayout& model, const Plan& plan) {
  TierBytes bytes = total_bytes(list_allocations(model, plan));
  bytes[Tier::kDevice] += predict_tensor_bytes(model, plan);
  return bytes;
}

namespace {

const char* row_of(Space space) {
  if (space == Space::kWeights) return "weights";
  if (space == Space::kGradients) return "gradients";
  if (holds_optimizer_state(space)) return "optimizer";
  if (holds_shadow(space)) return "reference";
  return space == Space::kHostSwap || space == Space::kNvmeSwap ? "activations" : "buffers";
}

}  // namespace

std::string memory_table(const ModelLayout& model, const Plan& plan, const TierBytes& budgets) {
  std::map<std::string, TierBytes> rows{{"total", predict_bytes(model, plan)}, {"budget", budgets}};
  for (const auto& [place, tier] : list_allocations(model, plan)) {
    rows[row_of(place.space)][tier] += footprint(place.end());
  }
  rows["activations"][Tier::kDevice] += predict_tensor_bytes(model, plan);

  constexpr int kColumn = 13;
  std::ostringstream table;
  table << std::left << std::setw(kColumn + 4) << "Memory per rank" << std::right;
  for (const Tier tier : kTiers) table << std::setw(kColumn) << name_of(tier);
  for (const std::string name : {"weights", "gradients", "optimizer", "reference", "activations",
                                 "buffers", "total", "budget"}) {
    if (name == "reference" && !rows.contains(name)) continue;
    table << "\n  " << std::left << std::setw(kColumn + 2) << name << std::right;
    for (const Tier tier : kTiers) {
      table << std::setw(kColumn) << (rows[name][tier] > 0 ? format_bytes(rows[name][tier]) : "-");
    }
  }
  return table.str();
}

}  // namespace sluice::plan
