// Gemma 3: Gemma 2 with a norm of each query and key in place of the cap on the scores. Five layers
// in six have a window, and a RoPE of their own.
#include <cmath>

#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture gemma3_text(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 262208},
                      {"hidden_size", 2304},
                      {"intermediate_size", 9216},
                      {"num_hidden_layers", 26},
                      {"num_attention_heads", 8},
                      {"num_key_value_heads", 4},
                      {"head_dim", 256},
                      {"pad_token_id", 0},
                      {"tie_word_embeddings", true},
                      {"sliding_window", 4096},
                      {"max_position_embeddings", 131072},
                      {"rope_theta", 1e6}};
  const DecoderConfig config(given, defaults, kernels::NormKind::kOffsetRms);
  Architecture model = config.outline();
  model.embedding.scale = std::sqrt(config.hidden);
  model.head.soft_cap = config.positive("final_logit_softcapping").value_or(0);

  const RopeByLayerType rope =
      read_rope_by_layer_type(config, config.rope_shape(), "rope_local_base_freq", 1e4, model);
  const int64_t period = config.find("sliding_window_pattern", codec::integer(1)).value_or(6);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = config.slides(layer, (layer + 1) % period != 0);
    nn::AttentionSpec attention =
        config.attention(slides ? rope.sliding : rope.full, config.flag("attention_bias"));
    attention.window = slides ? config.window() : 0;
    attention.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar").value_or(256));
    attention.norms = config.norms_of_each_head();
    model.layers.push_back(
        {{config.norm("input_layernorm"), attention, config.norm("post_attention_layernorm")},
         {config.norm("pre_feedforward_layernorm"), config.gelu_mlp(),
          config.norm("post_feedforward_layernorm")}});
  }
  return model;
}

}  // namespace sluice::models::families
