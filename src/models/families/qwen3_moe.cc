// Qwen3's mixtures: Qwen3 with experts in the place of its MLPs.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture qwen3_moe(const formats::ModelConfig& given) {
  const Json defaults{{"intermediate_size", 6144},        {"num_key_value_heads", 4},
                      {"max_position_embeddings", 32768}, {"sliding_window", 4096},
                      {"moe_intermediate_size", 768},     {"num_experts_per_tok", 8},
                      {"router_aux_loss_coef", 0.001}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.norms = config.norms_of_each_head();
  attention.window = config.flag("use_sliding_window") ? config.window() : 0;
  const nn::ExpertsSpec experts = config.experts(model, 128, "moe_intermediate_size");

  for (int64_t layer = 0; layer < config.layers; ++layer) {
    model.layers.push_back(config.has_experts(layer)
                               ? config.pre_norm_layer(attention, experts)
                               : config.pre_norm_layer(attention, config.mlp()));
  }
  return model;
}

}  // namespace sluice::models::families
