// Phi-3 and Phi-4: Llama with its projections stored side by side. Some turn only a part of each
// head, and extend their context by LongRoPE.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {
namespace {

// The first of these models called it "su" or "yarn".
formats::ModelConfig with_longrope_named(const formats::ModelConfig& config) {
  Json scaling = config.section("rope_scaling").object();
  for (const char* key : {"type", "rope_type"}) {
    const Json type = scaling.value(key, Json());
    if (type == "su" || type == "yarn") scaling[key] = "longrope";
  }
  return config.with({{"rope_scaling", scaling}});
}

}  // namespace

Architecture phi3(const formats::ModelConfig& given) {
  const Json defaults{{"vocab_size", 32064},
                      {"hidden_size", 3072},
                      {"intermediate_size", 8192},
                      {"num_hidden_layers", 32},
                      {"num_attention_heads", 32},
                      {"max_position_embeddings", 4096},
                      {"original_max_position_embeddings", 4096},
                      {"rms_norm_eps", 1e-5},
                      {"pad_token_id", 32000}};
  const DecoderConfig config(with_longrope_named(given), defaults);
  Architecture model = config.outline();

  nn::AttentionSpec attention = config.attention(config.rope(model, /*may_be_partial=*/true));
  const int64_t all_heads = config.heads + (2 * config.key_value_heads);
  attention.input.outputs = {{"self_attn.qkv_proj", all_heads * config.head_dim}};
  attention.window = config.window();
  nn::MlpSpec mlp = config.mlp();
  mlp.up.outputs = {{"mlp.gate_up_proj", 2 * config.intermediate}};

  nn::LayerSpec layer = config.pre_norm_layer(attention, mlp);
  for (nn::ResidualSpec& residual : layer)
    residual.dropout = read_fraction(config, "resid_pdrop", 0);
  model.layers.assign(config.layers, layer);
  return model;
}

}  // namespace sluice::models::families
