// Mixtral: Mistral with a few large experts, which its files name in their own way.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture mixtral(const formats::ModelConfig& given) {
  const Json defaults{{"num_key_value_heads", 8}, {"max_position_embeddings", 131072},
                      {"rms_norm_eps", 1e-5},     {"rope_theta", 1e6},
                      {"num_experts_per_tok", 2}, {"router_aux_loss_coef", 0.001}};
  const DecoderConfig config(given, defaults);
  if (config.find("router_jitter_noise", codec::number()).value_or(0) > 0) {
    config.refuse("router_jitter_noise is not supported. It is only for training, so set it to 0");
  }
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model));
  attention.window = config.window();
  nn::ExpertsSpec experts = config.experts(model, 8, "intermediate_size");
  experts.rule.normalizes = true;
  model.file_layout.experts = {.block = "block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"};
  model.layers.assign(config.layers, config.pre_norm_layer(attention, experts));
  return model;
}

}  // namespace sluice::models::families
