// SmolLM3: Llama with no positions at all in every fourth layer.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {
namespace {

// Despite its name, no_rope_layers has a 1 for each layer that has RoPE.
bool has_rope(const formats::ModelConfig& config, int64_t layer) {
  const auto listed =
      config.find("no_rope_layers", codec::list_of(codec::integer(0, 1), "a list of 0 and 1"));
  if (!listed)
    return (layer + 1) % config.find("no_rope_layer_interval", codec::integer(1)).value_or(4) != 0;
  if (layer >= std::ssize(*listed)) config.refuse("no_rope_layers has no entry for layer ", layer);
  return (*listed)[layer] == 1;
}

}  // namespace

Architecture smollm3(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 128256},
                      {"hidden_size", 2048},
                      {"intermediate_size", 11008},
                      {"num_hidden_layers", 36},
                      {"num_attention_heads", 16},
                      {"num_key_value_heads", 4},
                      {"max_position_embeddings", 32768},
                      {"rope_theta", 2e6},
                      {"pad_token_id", 128004},
                      {"tie_word_embeddings", true}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();

  const auto rope = config.rope(model);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool turns = has_rope(config, layer);
    nn::AttentionSpec attention =
        config.attention(turns ? rope : nullptr, config.flag("attention_bias"));
    if (config.slides(layer, config.flag("use_sliding_window") && !turns))
      attention.window = config.window();
    model.layers.push_back(config.pre_norm_layer(attention, config.mlp(config.flag("mlp_bias"))));
  }
  return model;
}

}  // namespace sluice::models::families
