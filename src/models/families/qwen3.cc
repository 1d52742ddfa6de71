// Qwen3: Qwen2 with a norm of each query and key in place of the biases.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture qwen3(const formats::ModelConfig& given) {
  const DecoderConfig config(given, {{"num_key_value_heads", 32},
                                     {"head_dim", 128},
                                     {"max_position_embeddings", 32768},
                                     {"sliding_window", 4096}});
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model), config.flag("attention_bias"));
  attention.norms = config.norms_of_each_head();

  const int64_t window = config.flag("use_sliding_window") ? config.window() : 0;
  const int64_t first_sliding = config.find("max_window_layers", codec::integer(0)).value_or(28);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    attention.window = window > 0 && config.slides(layer, layer >= first_sliding) ? window : 0;
    model.layers.push_back(config.pre_norm_layer(attention, config.mlp()));
  }
  return model;
}

}  // namespace sluice::models::families
