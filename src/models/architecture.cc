#include "src/models/architecture.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "src/models/families.h"
#include "src/models/transformers_model.h"
#include "src/nn/decoder.h"

namespace sluice::models {
namespace {

std::optional<formats::Packing> read_packing(const formats::ModelConfig& config) {
  if (config.raw("quantization_config").is_null()) return std::nullopt;
  const formats::ModelConfig quantization = config.section("quantization_config");
  std::string method = quantization.find("quant_method", codec::text()).value_or("bitsandbytes");
  if (method == "bitsandbytes") {
    const bool has_4_bits = quantization.flag("load_in_4bit", quantization.flag("_load_in_4bit"));
    method = has_4_bits ? quantization.find("bnb_4bit_quant_type", codec::text()).value_or("fp4")
                        : "8-bit bitsandbytes";
  }
  const std::optional<formats::Packing> packing = codec::choice<formats::Packing>().read(method);
  if (!packing) {
    config.refuse("the model is quantized (", method,
                  "), and Sluice reads only NF4, FP8 and MXFP4. ",
                  "Use the model that it was made from, with model.quantize=nf4 to save memory");
  }
  return packing;
}

void refuse_variants(const formats::ModelConfig& config) {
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
  transformers_dropout = probability;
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

Architecture architecture_of(const formats::ModelConfig& config) {
  const std::string type = config.need("model_type", codec::text());
  const std::optional<formats::Packing> packing = read_packing(config);
  refuse_variants(config);
  const auto* family = std::ranges::find(families::kAll, type, &families::Family::model_type);
  if (family == families::kAll.end()) {
    config.refuse("the model type \"", type, "\" has no native implementation. Leave ",
                  "model.implementation at auto. The native ones are ", join(list_model_types()));
  }
  Architecture model = family->read(config);
  require_causal(
      config, model.file_layout.other_parts.empty() ? "ForCausalLM" : "ForConditionalGeneration");
  model.model_type = type;
  if (packing) model.packing = packing;
  // Weights are always exported expanded.
  model.config_for_export = [edit = model.config_for_export](Json saved,
                                                             std::optional<int64_t> longer_rows) {
    saved.erase("quantization_config");
    return edit(std::move(saved), longer_rows);
  };
  return model;
}

Architecture transformers_architecture(const formats::ModelConfig& config,
                                       const std::optional<std::filesystem::path>& weights) {
  Architecture model;
  model.model_type = config.need("model_type", codec::text());
  if (!TransformersModel::opener()) {
    config.refuse("this model needs transformers' layers, and so Python. Train it with the ",
                  "`sluice` command, or with sluice.train()");
  }
  if (!config.raw("quantization_config").is_null()) {
    config.refuse("the model is quantized, and Sluice reads quantized models only of its built-in ",
                  "families, with their native layers. Use the model that it was made from");
  }
  model.transformers = TransformersModel::opener()(config, weights);
  const TransformersModel::Facts facts = model.transformers->facts();
  model.embedding.vocabulary = facts.vocabulary;
  model.max_positions = facts.max_positions;
  model.longer_rows_work = false;
  model.takes_images = facts.takes_images;
  model.router_loss = facts.router_loss;
  return model;
}

plan::ModelLayout layout_of(const Architecture& model, const nn::DecoderOptions& options) {
  if (!model.transformers) return nn::Decoder(model, options).layout();
  const Json blocks = model.transformers->blocks(model.transformers->tuning_for(options));
  plan::ModelLayout layout = layout_of_blocks(blocks, {options.precision, options.state});
  layout.sequence_length = options.sequence_length;
  layout.sequences_per_row = options.sequences_per_row;
  layout.shadow = options.shadow;
  // As a rule, a layer caches no more for a token than it passes on.
  const TransformersModel::Facts facts = model.transformers->facts();
  const int64_t hidden = facts.hidden * size_of(options.precision);
  layout.blocks[0].output_bytes_per_token = hidden;
  layout.blocks[0].cached_bytes_per_token = facts.layers * hidden;
  return layout;
}

Json tiny_model_config() {
  return {{"model_type", "llama"},    {"vocab_size", 256},      {"hidden_size", 64},
          {"intermediate_size", 128}, {"num_hidden_layers", 2}, {"num_attention_heads", 4}};
}

std::vector<std::string> list_model_types() {
  const auto types = std::views::transform(families::kAll, &families::Family::model_type);
  return {types.begin(), types.end()};
}

}  // namespace sluice::models
