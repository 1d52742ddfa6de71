// gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped activation.
#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {

Architecture gpt_oss(const formats::ModelConfig& given) {
  const Json usual_rope{{"rope_type", "yarn"},
                        {"factor", 32.0},
                        {"truncate", false},
                        {"original_max_position_embeddings", 4096}};
  const Json defaults{{"num_key_value_heads", 8},
                      {"head_dim", 64},
                      {"max_position_embeddings", 131072},
                      {"sliding_window", 128},
                      {"rms_norm_eps", 1e-5},
                      {"rope_theta", 150000},
                      {"rope_parameters", usual_rope},
                      {"num_experts_per_tok", 4},
                      {"router_aux_loss_coef", 0.001}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();
  nn::AttentionSpec attention =
      config.attention(config.rope(model), config.flag("attention_bias", true));
  attention.sinks = "self_attn.sinks";

  nn::ExpertsSpec experts = config.experts(model, 128, "intermediate_size");
  experts.router = "mlp.router";
  experts.router_bias = true;
  experts.rule.normalizes = true;  // which makes it a softmax of the chosen alone
  experts.gating = kernels::Gating::kClamped;
  experts.bias = true;
  experts.transposed = true;
  model.file_layout.experts.reset();  // its files have one tensor for all, too

  for (int64_t layer = 0; layer < config.layers; ++layer) {
    attention.window = config.slides(layer, layer % 2 == 0) ? config.window() : 0;
    model.layers.push_back(config.pre_norm_layer(attention, experts));
  }
  return model;
}

}  // namespace sluice::models::families
