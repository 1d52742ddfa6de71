// IBM's Granite 3 and the dense Granite 4: Llama with four multipliers.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture granite(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 32000},        {"hidden_size", 4096},
                      {"intermediate_size", 11008}, {"num_hidden_layers", 32},
                      {"num_attention_heads", 32},  {"max_position_embeddings", 2048}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();
  model.embedding.scale = config.positive("embedding_multiplier").value_or(1);
  model.head.logit_divisor = config.positive("logits_scaling").value_or(1);

  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.scale = config.positive("attention_multiplier").value_or(1);
  nn::LayerSpec layer = config.pre_norm_layer(attention, config.mlp(config.flag("mlp_bias")));
  for (nn::ResidualSpec& residual : layer)
    residual.scale = config.positive("residual_multiplier").value_or(1);
  model.layers.assign(config.layers, layer);
  return model;
}

}  // namespace sluice::models::families
