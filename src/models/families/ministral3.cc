// Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position.
#include <memory>

#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture ministral3(const formats::ModelConfig& given) {
  const Json usual_rope{{"rope_type", "yarn"},
                        {"rope_theta", 1e6},
                        {"factor", 16.0},
                        {"original_max_position_embeddings", 16384},
                        {"mscale", 1.0},
                        {"mscale_all_dim", 1.0},
                        {"llama_4_scaling_beta", 0.1}};
  const Json defaults{{"vocab_size", 131072},
                      {"hidden_size", 4096},
                      {"intermediate_size", 14336},
                      {"num_hidden_layers", 34},
                      {"num_attention_heads", 32},
                      {"num_key_value_heads", 8},
                      {"head_dim", 128},
                      {"max_position_embeddings", 262144},
                      {"rms_norm_eps", 1e-5},
                      {"pad_token_id", 11},
                      {"rope_parameters", usual_rope}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();

  nn::RopeSpec rope = *config.rope(model);
  rope.query_growth =
      config.section(rope_key(config)).need("llama_4_scaling_beta", codec::number());
  nn::AttentionSpec attention = config.attention(std::make_shared<nn::RopeSpec>(rope));
  attention.window = config.window();
  model.layers.assign(config.layers, config.pre_norm_layer(attention, config.mlp()));
  return model;
}

}  // namespace sluice::models::families
