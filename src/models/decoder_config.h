// The keys and the tensors' names that most families have in common with Llama.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "src/models/architecture.h"
#include "src/models/rope.h"

namespace sluice::models {

// Far above any published model, and low enough that no size overflows.
namespace limits {
inline constexpr int64_t kLayers = 1024;
inline constexpr int64_t kWidth = int64_t{1} << 20U;
inline constexpr int64_t kHeads = 4096;
inline constexpr int64_t kVocabulary = int64_t{1} << 24U;
inline constexpr int64_t kPositions = int64_t{1} << 30U;
}  // namespace limits

// From 0 up to 1, as a dropout or a norm's epsilon is.
float read_fraction(const formats::ModelConfig& config, const char* key, double usual);
// Of random weights.
float read_deviation(const formats::ModelConfig& config);

// Gives each part's spec as Llama has it. A family changes what is different.
class DecoderConfig : public formats::ModelConfig {
 public:
  // `defaults` are those of the family's config class in transformers.
  DecoderConfig(const formats::ModelConfig& given, const Json& defaults,
                kernels::NormKind norm_kind = kernels::NormKind::kRms);

  // All but the layers.
  Architecture outline() const;

  nn::NormSpec norm(const std::string& name) const { return norm(name, hidden); }
  nn::NormSpec norm(const std::string& name, int64_t width) const {
    return {name, width, norm_kind_, eps_};
  }
  // With no `rope`, it has no positions.
  nn::AttentionSpec attention(std::shared_ptr<const nn::RopeSpec> rope, bool bias = false) const;
  // Of queries and keys.
  nn::AttentionSpec::Norms norms_of_each_head() const {
    return {norm("self_attn.q_norm", head_dim), norm("self_attn.k_norm", head_dim)};
  }
  nn::AttentionSpec::Norms norms_across_heads() const {
    return {norm("self_attn.q_norm", heads * head_dim),
            norm("self_attn.k_norm", key_value_heads * head_dim)};
  }
  nn::MlpSpec mlp(bool bias = false) const;
  // Likewise, for a family that names its activation in hidden_activation, and has GELU.
  nn::MlpSpec gelu_mlp() const;
  // One under another name than `mlp`, with no bias.
  nn::MlpSpec mlp_named(const std::string& name, int64_t width) const;
  // With softmax routing, and a matrix for each in the files. It also reads `model`'s router_loss.
  nn::ExpertsSpec experts(Architecture& model, int usual_count, const char* width_key) const;
  // As Qwen's configs say of that layer.
  bool has_experts(int64_t layer) const;
  nn::LayerSpec pre_norm_layer(const nn::AttentionSpec& attention,
                               const nn::SublayerSpec& mlp) const;

  // For all layers. Reading one also settles how `model` exports it, and its longest rows.
  std::shared_ptr<const nn::RopeSpec> rope(Architecture& model, bool may_be_partial = false) const;
  RopeShape rope_shape() const { return {head_dim, max_positions}; }

  // As layer_types says of that layer, or `usual` if there is no such list.
  bool slides(int64_t layer, bool usual) const;
  int64_t window() const { return find("sliding_window", codec::integer(0)).value_or(0); }
  int64_t size(const char* key, int64_t most, std::optional<int64_t> usual = std::nullopt) const;
  std::optional<double> positive(const std::string& key) const {
    return find(key, codec::number({.excludes_min = true}));
  }

  const int64_t layers;
  const int64_t hidden;
  const int64_t intermediate;
  const int64_t heads;
  const int64_t key_value_heads;
  const int64_t head_dim;
  const int64_t max_positions;

 private:
  void require_silu() const;
  nn::MlpSpec gated_mlp(const std::string& name, int64_t width, kernels::Activation activation,
                        bool bias) const;

  kernels::NormKind norm_kind_;
  float eps_;
  float deviation_;
};

// The model of the config's text_config, as it lies within one that also sees images.
// `usual_type` stands in for a model_type that it lacks.
Architecture text_model_of(const formats::ModelConfig& config, const char* usual_type);

}  // namespace sluice::models
