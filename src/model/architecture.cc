#include "src/model/architecture.h"

#include <cmath>

#include "src/formats/model_config.h"
#include "src/model/rope.h"

namespace sluice {
namespace {

// Far above any published model, and low enough that no size overflows.
constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxWidth = int64_t{1} << 20U;
constexpr int64_t kMaxHeads = 4096;
constexpr int64_t kMaxVocabulary = int64_t{1} << 24U;
constexpr int64_t kMaxPositions = int64_t{1} << 30U;

Codec<int64_t> count(int64_t most) { return codec::integer(1, most); }

bool flag(const ModelConfig& config, const char* key, bool usual) {
  return config.find(key, codec::boolean()).value_or(usual);
}

float fraction(const ModelConfig& config, const char* key, double usual) {
  return static_cast<float>(
      config.find(key, codec::number({.max = 1, .excludes_max = true})).value_or(usual));
}

double usual_attention_scale(const Architecture& model) {
  return 1 / std::sqrt(static_cast<double>(model.head_dim));
}

void refuse_variants(const ModelConfig& config, const std::string& type) {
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
  for (const Json& name : config.raw("architectures")) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    if (text.find("For") != std::string::npos && !text.ends_with("ForCausalLM")) {
      config.refuse(text, " is not a causal language model, and Sluice trains those only");
    }
  }
}

void read_gpt2(const ModelConfig& config, Architecture& model) {
  // transformers accepts the common name for each of GPT-2's own.
  const auto size = [&](const char* own, const char* common, int64_t most, int64_t usual) {
    return config.find(config.mentions(common) ? common : own, count(most)).value_or(usual);
  };
  model.family = Family::kGpt2;
  model.vocabulary = config.find("vocab_size", count(kMaxVocabulary)).value_or(50257);
  model.hidden = size("n_embd", "hidden_size", kMaxWidth, 768);
  model.feed_forward = config.find("n_inner", count(kMaxWidth)).value_or(4 * model.hidden);
  model.heads = model.key_value_heads = size("n_head", "num_attention_heads", kMaxHeads, 12);
  if (model.hidden % model.heads != 0) {
    config.refuse(model.heads, " heads do not divide the hidden size ", model.hidden);
  }
  model.head_dim = model.hidden / model.heads;
  model.max_positions = size("n_positions", "max_position_embeddings", kMaxPositions, 1024);
  model.longer_rows_work = false;
  model.norm = NormKind::kLayer;
  model.norm_eps = fraction(config, "layer_norm_epsilon", 1e-5);
  model.qkv_bias = model.output_bias = model.mlp_bias = true;
  model.tied = flag(config, "tie_word_embeddings", true);
  model.dropouts = {fraction(config, "embd_pdrop", 0.1), fraction(config, "attn_pdrop", 0.1),
                    fraction(config, "resid_pdrop", 0.1)};

  const auto curve = config.find("activation_function", codec::text()).value_or("gelu_new");
  if (curve != "gelu" && curve != "gelu_new" && curve != "gelu_pytorch_tanh") {
    config.refuse("the activation \"", curve, "\" is not supported. Sluice has gelu, gelu_new ",
                  "and gelu_pytorch_tanh for GPT-2");
  }
  model.activation = curve == "gelu" ? Activation::kGelu : Activation::kGeluTanh;
  if (flag(config, "add_cross_attention", false)) config.refuse("cross-attention is not supported");

  const double scale = flag(config, "scale_attn_weights", true) ? usual_attention_scale(model) : 1;
  const bool by_depth = flag(config, "scale_attn_by_inverse_layer_idx", false);
  const int64_t layers = size("n_layer", "num_hidden_layers", kMaxLayers, 12);
  for (int64_t depth = 1; depth <= layers; ++depth) {
    model.layers.push_back({.attention_scale = scale / static_cast<double>(by_depth ? depth : 1)});
  }
}

int64_t window_of(const ModelConfig& config, const std::string& type, int64_t layer) {
  if (type == "llama") return 0;
  const int64_t window = config.find("sliding_window", codec::integer(0))
                             .value_or(config.mentions("sliding_window") ? 0 : 4096);
  const Json types = config.raw("layer_types");
  if (type != "mistral" && !flag(config, "use_sliding_window", false)) return 0;
  if (types.is_array() && layer < std::ssize(types)) {
    return types.at(layer) == "sliding_attention" ? window : 0;
  }
  if (type == "mistral") return window;
  return layer >= config.find("max_window_layers", codec::integer(0)).value_or(28) ? window : 0;
}

void read_llama_family(const ModelConfig& config, Architecture& model) {
  const std::string& type = model.model_type;
  const bool llama = type == "llama";
  const bool mistral = type == "mistral";
  model.vocabulary = config.need("vocab_size", count(kMaxVocabulary));
  model.hidden = config.need("hidden_size", count(kMaxWidth));
  model.feed_forward = config.need("intermediate_size", count(kMaxWidth));
  model.heads = config.need("num_attention_heads", count(kMaxHeads));

  // Where a key is left out, each type has transformers' default for it.
  const bool as_heads = llama || config.mentions("num_key_value_heads");
  const int64_t other_key_heads = mistral ? 8 : 32;
  model.key_value_heads = config.find("num_key_value_heads", count(kMaxHeads))
                              .value_or(as_heads ? model.heads : other_key_heads);
  model.head_dim = config.find("head_dim", count(kMaxHeads))
                       .value_or(type == "qwen3" ? 128 : model.hidden / model.heads);
  if (model.head_dim == 0 || model.heads % model.key_value_heads != 0) {
    config.refuse(model.heads, " heads do not suit ", model.key_value_heads,
                  " key/value heads and the hidden size ", model.hidden);
  }
  const int64_t other_positions = mistral ? 131072 : 32768;
  model.max_positions = config.find("max_position_embeddings", count(kMaxPositions))
                            .value_or(llama ? 2048 : other_positions);
  read_rope(config, model);

  model.norm_eps = fraction(config, "rms_norm_eps", 1e-6);
  model.qk_norm = type == "qwen3";
  model.output_bias = (llama || model.qk_norm) && flag(config, "attention_bias", false);
  model.qkv_bias = model.output_bias || type == "qwen2";
  model.mlp_bias = llama && flag(config, "mlp_bias", false);
  model.tied = flag(config, "tie_word_embeddings", false);
  model.dropouts.attention = fraction(config, "attention_dropout", 0);
  const auto padding =
      config.find("pad_token_id", codec::integer(-model.vocabulary, model.vocabulary - 1));
  if (padding) model.padding_token = (*padding + model.vocabulary) % model.vocabulary;

  const std::string curve = config.find("hidden_act", codec::text()).value_or("silu");
  if (curve != "silu" && curve != "swish") {
    config.refuse("the activation \"", curve, "\" is not supported. Sluice has silu for ", type);
  }
  const int64_t layers = config.need("num_hidden_layers", count(kMaxLayers));
  for (int64_t layer = 0; layer < layers; ++layer) {
    model.layers.push_back({window_of(config, type, layer), usual_attention_scale(model)});
  }
}

}  // namespace

void Architecture::set_dropout(float probability) {
  dropouts.attention = probability;
  if (family == Family::kGpt2) dropouts.embedding = dropouts.residual = probability;
}

Architecture read_architecture(const std::filesystem::path& config_json) {
  const ModelConfig config(read_json_object(config_json), str(config_json));
  Architecture model;
  const std::string& type = model.model_type = config.need("model_type", codec::text());
  refuse_variants(config, type);
  if (type == "gpt2") {
    read_gpt2(config, model);
  } else if (type == "llama" || type == "mistral" || type == "qwen2" || type == "qwen3") {
    read_llama_family(config, model);
  } else {
    config.refuse("the model type \"", type, "\" is not supported. Sluice trains gpt2, llama ",
                  "(which includes Yi and SmolLM), mistral, qwen2 and qwen3");
  }
  model.initial_deviation = static_cast<float>(
      config.find("initializer_range", codec::number({.max = 1})).value_or(0.02));
  return model;
}

}  // namespace sluice
