#include "src/models/architecture.h"

#include <algorithm>
#include <numeric>

#include "src/models/families.h"

namespace sluice::models {
namespace {

void refuse_variants(const formats::ModelConfig& config, const std::string& type) {
  if (!config.raw("quantization_config").is_null()) {
    const auto method = config.section("quantization_config").find("quant_method", codec::text());
    config.refuse("the model is quantized (", method.value_or("quantization_config"),
                  "), and quantized weights cannot be trained. Use the model it was made from");
  }
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (config.find(key, codec::integer(0)).value_or(0) > 0) {
      config.refuse(type, " is a mixture-of-experts model, and Sluice trains dense ones only");
    }
  }
  for (const char* key : {"add_cross_attention", "use_bidirectional_attention"}) {
    if (config.flag(key)) config.refuse(key, " is set, and Sluice has only causal self-attention");
  }
}

void require_causal(const formats::ModelConfig& config, const std::string& ending) {
  for (const Json& name : config.raw("architectures")) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    if (text.find("For") != std::string::npos && !text.ends_with(ending)) {
      config.refuse(text, " is not a causal language model, and Sluice trains those only");
    }
  }
}

}  // namespace

void Architecture::set_dropout(float probability) {
  const auto set = [probability](std::optional<float>& dropout) {
    if (dropout) dropout = probability;
  };
  set(embedding.dropout);
  for (nn::LayerSpec& layer : layers) {
    for (nn::ResidualSpec& residual : layer) {
      set(residual.dropout);
      if (auto* attention = std::get_if<nn::AttentionSpec>(&residual.sublayer))
        set(attention->dropout);
    }
  }
}

int64_t Architecture::heads() const {
  int64_t common = 0;
  for (const nn::LayerSpec& layer : layers) {
    for (const nn::ResidualSpec& residual : layer) {
      if (const auto* attention = std::get_if<nn::AttentionSpec>(&residual.sublayer)) {
        common = std::gcd(common, attention->heads);
      }
    }
  }
  return common;
}

Architecture read_architecture(const std::filesystem::path& config_json) {
  return architecture_of({read_json_object(config_json), str(config_json)});
}

Architecture architecture_of(const formats::ModelConfig& config) {
  const std::string type = config.need("model_type", codec::text());
  refuse_variants(config, type);
  const auto* family = std::ranges::find(families::kAll, type, &families::Family::model_type);
  if (family == families::kAll.end()) {
    config.refuse("the model type \"", type, "\" is not supported. Sluice trains ",
                  join(list_model_types()));
  }
  Architecture model = family->read(config);
  require_causal(config,
                 model.wrapper.other_parts.empty() ? "ForCausalLM" : "ForConditionalGeneration");
  model.model_type = type;
  return model;
}

std::vector<std::string> list_model_types() {
  std::vector<std::string> types;
  types.reserve(families::kAll.size());
  for (const families::Family& family : families::kAll) types.emplace_back(family.model_type);
  return types;
}

}  // namespace sluice::models
