// OLMo 2: the norms come after the sublayers, and queries and keys are normed across all heads.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture olmo2(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 50304},        {"hidden_size", 4096},
                      {"intermediate_size", 11008}, {"num_hidden_layers", 32},
                      {"num_attention_heads", 32},  {"max_position_embeddings", 2048},
                      {"rms_norm_eps", 1e-5},       {"pad_token_id", 1}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();

  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.norms = config.norms_across_heads();
  const nn::LayerSpec layer{
      {.sublayer = attention, .post_norm = config.norm("post_attention_layernorm")},
      {.sublayer = config.mlp(), .post_norm = config.norm("post_feedforward_layernorm")}};
  model.layers.assign(config.layers, layer);
  return model;
}

}  // namespace sluice::models::families
