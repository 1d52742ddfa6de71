// OLMo 3: OLMo 2 with a window in three layers of four. Only the others' RoPE is scaled.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture olmo3(const formats::ModelConfig& given) {
  constexpr double kTheta = 5e5;
  const Json defaults{{"vocab_size", 50304},        {"hidden_size", 4096},
                      {"intermediate_size", 11008}, {"num_hidden_layers", 32},
                      {"num_attention_heads", 32},  {"max_position_embeddings", 2048},
                      {"rms_norm_eps", 1e-5},       {"pad_token_id", 1},
                      {"sliding_window", 4096},     {"rope_theta", kTheta}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();

  const RopeByLayerType rope =
      read_rope_by_layer_type(config, config.rope_shape(), nullptr, kTheta, model);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = config.slides(layer, (layer + 1) % 4 != 0);
    nn::AttentionSpec attention =
        config.attention(slides ? rope.sliding : rope.full, config.flag("attention_bias"));
    attention.window = slides ? config.window() : 0;
    attention.norms = config.norms_across_heads();
    model.layers.push_back(
        {{.sublayer = attention, .post_norm = config.norm("post_attention_layernorm")},
         {.sublayer = config.mlp(), .post_norm = config.norm("post_feedforward_layernorm")}});
  }
  return model;
}

}  // namespace sluice::models::families
