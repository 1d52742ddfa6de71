// OLMoE: many small experts, and queries and keys that are normed across all heads.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture olmoe(const formats::ModelConfig& given) {
  const Json defaults{{"max_position_embeddings", 4096},
                      {"rms_norm_eps", 1e-5},
                      {"pad_token_id", 1},
                      {"num_experts_per_tok", 8},
                      {"router_aux_loss_coef", 0.01}};
  const DecoderConfig config(given, defaults);
  if (!config.raw("clip_qkv").is_null()) config.refuse("clip_qkv is not supported");
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.norms = config.norms_across_heads();
  const nn::ExpertsSpec experts = config.experts(model, 64, "intermediate_size");
  model.layers.assign(config.layers, config.pre_norm_layer(attention, experts));
  return model;
}

}  // namespace sluice::models::families
