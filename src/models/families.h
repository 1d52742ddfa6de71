// The registry. Each family is a file in families/, named as its config's model_type is.
#pragma once

#include <array>
#include <string_view>

#include "src/models/architecture.h"

namespace sluice::models::families {

Architecture gemma2(const formats::ModelConfig& given);
Architecture gemma3(const formats::ModelConfig& given);
Architecture gemma3_text(const formats::ModelConfig& given);
Architecture glm4_moe(const formats::ModelConfig& given);
Architecture gpt2(const formats::ModelConfig& given);
Architecture gpt_oss(const formats::ModelConfig& given);
Architecture granite(const formats::ModelConfig& given);
Architecture llama(const formats::ModelConfig& given);
Architecture ministral3(const formats::ModelConfig& given);
Architecture mistral(const formats::ModelConfig& given);
Architecture mistral3(const formats::ModelConfig& given);
Architecture mixtral(const formats::ModelConfig& given);
Architecture olmo2(const formats::ModelConfig& given);
Architecture olmo3(const formats::ModelConfig& given);
Architecture olmoe(const formats::ModelConfig& given);
Architecture phi3(const formats::ModelConfig& given);
Architecture qwen2(const formats::ModelConfig& given);
Architecture qwen2_moe(const formats::ModelConfig& given);
Architecture qwen3(const formats::ModelConfig& given);
Architecture qwen3_moe(const formats::ModelConfig& given);
Architecture smollm3(const formats::ModelConfig& given);

struct Family {
  std::string_view model_type;
  Architecture (*read)(const formats::ModelConfig& given);
};

inline constexpr auto kAll = std::to_array<Family>({
    {"gemma2", gemma2},     {"gemma3", gemma3},       {"gemma3_text", gemma3_text},
    {"glm4_moe", glm4_moe}, {"gpt2", gpt2},           {"gpt_oss", gpt_oss},
    {"granite", granite},   {"llama", llama},         {"ministral3", ministral3},
    {"mistral", mistral},   {"mistral3", mistral3},   {"mixtral", mixtral},
    {"olmo2", olmo2},       {"olmo3", olmo3},         {"olmoe", olmoe},
    {"phi3", phi3},         {"qwen2", qwen2},         {"qwen2_moe", qwen2_moe},
    {"qwen3", qwen3},       {"qwen3_moe", qwen3_moe}, {"smollm3", smollm3},
});

}  // namespace sluice::models::families
