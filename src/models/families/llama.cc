// Llama 2 and 3, and the many models that have their layout, such as Yi and SmolLM2.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture llama(const formats::ModelConfig& given) {
  const DecoderConfig config(given, {{"max_position_embeddings", 2048}});
  Architecture model = config.outline();
  const nn::AttentionSpec attention =
      config.attention(config.rope(model), config.flag("attention_bias"));
  model.layers.assign(config.layers,
                      config.pre_norm_layer(attention, config.mlp(config.flag("mlp_bias"))));
  return model;
}

}  // namespace sluice::models::families
