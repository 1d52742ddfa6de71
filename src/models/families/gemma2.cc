// Gemma 2: a norm on both sides of each sublayer, a window in every other layer, and soft caps on
// the scores and the logits.
#include <cmath>

#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture gemma2(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 256000},
                      {"hidden_size", 2304},
                      {"intermediate_size", 9216},
                      {"num_hidden_layers", 26},
                      {"num_attention_heads", 8},
                      {"num_key_value_heads", 4},
                      {"head_dim", 256},
                      {"pad_token_id", 0},
                      {"tie_word_embeddings", true},
                      {"sliding_window", 4096},
                      {"max_position_embeddings", 8192},
                      {"attn_logit_softcapping", 50},
                      {"final_logit_softcapping", 30}};
  const DecoderConfig config(given, defaults, kernels::NormKind::kOffsetRms);
  Architecture model = config.outline();
  model.embedding.scale = std::sqrt(config.hidden);
  model.head.soft_cap = config.positive("final_logit_softcapping").value_or(0);

  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar").value_or(256));
  attention.soft_cap = config.positive("attn_logit_softcapping").value_or(0);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    attention.window = config.slides(layer, layer % 2 == 0) ? config.window() : 0;
    model.layers.push_back(
        {{config.norm("input_layernorm"), attention, config.norm("post_attention_layernorm")},
         {config.norm("pre_feedforward_layernorm"), config.gelu_mlp(),
          config.norm("post_feedforward_layernorm")}});
  }
  return model;
}

}  // namespace sluice::models::families
