// LoRA's settings. No LibTorch.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::checkpoint {

// PEFT names an adapter's matrices by the module that they adapt, between these.
inline constexpr std::string_view kAdapterPrefix = "base_model.model.";
inline constexpr std::string_view kAdapterDown = ".lora_A.weight";  // [rank, inputs]
inline constexpr std::string_view kAdapterUp = ".lora_B.weight";    // [outputs, rank]
// [trained tokens, hidden]. They take the place of those tokens' rows.
inline constexpr std::string_view kAdapterTokenRows = ".token_adapter.trainable_tokens_delta";

// How the names of a layer's two tensors of experts end. PEFT adapts those as parameters, not as
// modules. Its matrices for them are [experts * rank, inputs] and [outputs, rank * experts].
inline constexpr std::string_view kExpertsUp = ".experts.gate_up_proj";
inline constexpr std::string_view kExpertsDown = ".experts.down_proj";
// PEFT wraps the experts' module once for each. With both, this follows its name for the first.
inline constexpr std::string_view kInnerWrapper = ".base_layer";

constexpr bool is_of_experts(std::string_view name) {
  return name.ends_with(kExpertsUp) || name.ends_with(kExpertsDown);
}
// As PEFT matches them.
bool is_named_by(const std::string& name, const std::string& target);

// "model.norm" for "model.norm.weight".
inline std::string module_of(const std::string& tensor) {
  return tensor.substr(0, tensor.rfind('.'));
}

struct LoraConfig {
  static constexpr int64_t kMaxRank = 4096;
  static constexpr int64_t kMaxTokens = 4096;

  bool enabled = false;
  int64_t rank = 16;
  double alpha = 32;
  double dropout = 0;
  std::vector<std::string> targets;            // none: all of a layer's projections
  std::optional<std::vector<int64_t>> tokens;  // sorted; auto, until the data has been seen
  bool rank_stabilized = false;
  std::vector<std::string> train_also;
  std::optional<std::string> start_from;

  void declare(Fields& fields);

  double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  }
  // Whether the run begins as its base, so that leaving the adapters out gives the reference model.
  bool starts_as_base() const { return enabled && !start_from; }
  // Whether train_also names a module, by the end of its whole name as in PEFT.
  bool trains_whole(const std::string& module) const;
  // `tokens` with these too.
  void train_tokens(const std::vector<int64_t>& ids);
  // A projection is named within its layer: "self_attn.q_proj".
  bool adapts(const std::string& projection) const;
  // `targets` as PEFT needs them. One that names none of the layers' `projections` is an
  // InputError.
  std::vector<std::string> resolve_targets(const std::vector<std::string>& projections) const;
};

}  // namespace sluice::checkpoint
