// A small model of any family, with sizes that suit the fused kernels and fp8.
#pragma once

#include <string>

#include "src/models/architecture.h"

namespace sluice {

inline models::Architecture architecture_from(const Json& config) {
  return models::architecture_of({config, "config.json"});
}

inline Json tiny_config(const std::string& model_type) {
  Json config{{"model_type", model_type}, {"vocab_size", 101},      {"hidden_size", 32},
              {"intermediate_size", 48},  {"num_hidden_layers", 2}, {"num_attention_heads", 4},
              {"num_key_value_heads", 2}, {"head_dim", 16},         {"max_position_embeddings", 64},
              {"sliding_window", 5},      {"pad_token_id", 0}};
  config.update({{"num_experts", 6},
                 {"num_experts_per_tok", 2},
                 {"moe_intermediate_size", 16},
                 {"shared_expert_intermediate_size", 32},
                 {"first_k_dense_replace", 0}});
  if (model_type == "gemma3") config["model_type"] = "gemma3_text";
  if (model_type == "mistral3") config["model_type"] = "mistral";
  return config["model_type"] == model_type
             ? config
             : Json{{"model_type", model_type}, {"text_config", config}};
}

}  // namespace sluice
