// Mistral: Llama with a sliding window.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture mistral(const formats::ModelConfig& given) {
  const DecoderConfig config(
      given,
      {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model));
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    attention.window = config.slides(layer, true) ? config.window() : 0;
    model.layers.push_back(config.pre_norm_layer(attention, config.mlp()));
  }
  return model;
}

}  // namespace sluice::models::families
