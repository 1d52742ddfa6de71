// Qwen1.5's and Qwen2's mixtures: Qwen2 with experts, and a shared one that has a gate of its own.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture qwen2_moe(const formats::ModelConfig& given) {
  const Json defaults{{"intermediate_size", 5632},        {"num_key_value_heads", 16},
                      {"max_position_embeddings", 32768}, {"sliding_window", 4096},
                      {"moe_intermediate_size", 1408},    {"shared_expert_intermediate_size", 5632},
                      {"num_experts_per_tok", 4},         {"router_aux_loss_coef", 0.001}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model));
  attention.input.bias = config.flag("qkv_bias", true);
  nn::ExpertsSpec experts = config.experts(model, 60, "moe_intermediate_size");
  experts.shared = config.mlp_named("mlp.shared_expert",
                                    config.size("shared_expert_intermediate_size", limits::kWidth));
  experts.shared_gate = "mlp.shared_expert_gate";

  const int64_t window = config.flag("use_sliding_window") ? config.window() : 0;
  const int64_t first_full = config.find("max_window_layers", codec::integer(0)).value_or(28);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    attention.window = config.slides(layer, layer % 2 == 0 && layer < first_full) ? window : 0;
    model.layers.push_back(config.has_experts(layer)
                               ? config.pre_norm_layer(attention, experts)
                               : config.pre_norm_layer(attention, config.mlp()));
  }
  return model;
}

}  // namespace sluice::models::families
