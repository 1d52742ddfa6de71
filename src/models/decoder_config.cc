#include "src/models/decoder_config.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sluice::models {

float read_fraction(const formats::ModelConfig& config, const char* key, double usual) {
  return static_cast<float>(
      config.find(key, codec::number({.max = 1, .excludes_max = true})).value_or(usual));
}

float read_deviation(const formats::ModelConfig& config) {
  return static_cast<float>(
      config.find("initializer_range", codec::number({.max = 1})).value_or(0.02));
}

DecoderConfig::DecoderConfig(const formats::ModelConfig& given, const Json& defaults,
                             kernels::NormKind norm_kind)
    : formats::ModelConfig(given.with_defaults(defaults)),
      layers(size("num_hidden_layers", limits::kLayers)),
      hidden(size("hidden_size", limits::kWidth)),
      intermediate(size("intermediate_size", limits::kWidth)),
      heads(size("num_attention_heads", limits::kHeads)),
      key_value_heads(size("num_key_value_heads", limits::kHeads, heads)),
      head_dim(size("head_dim", limits::kHeads, hidden / heads)),
      max_positions(size("max_position_embeddings", limits::kPositions)),
      norm_kind_(norm_kind),
      eps_(read_fraction(*this, "rms_norm_eps", 1e-6)),
      deviation_(read_deviation(*this)) {
  if (head_dim == 0 || heads % key_value_heads != 0) {
    refuse(heads, " heads do not suit ", key_value_heads, " key/value heads and the hidden size ",
           hidden);
  }
}

int64_t DecoderConfig::size(const char* key, int64_t most, std::optional<int64_t> usual) const {
  return usual ? find(key, codec::integer(1, most)).value_or(*usual)
               : need(key, codec::integer(1, most));
}

Architecture DecoderConfig::outline() const {
  const int64_t vocabulary = size("vocab_size", limits::kVocabulary);
  Architecture model;
  model.embedding = {.vocabulary = vocabulary, .hidden = hidden, .deviation = deviation_};
  if (const auto padding = find("pad_token_id", codec::integer(-vocabulary, vocabulary - 1))) {
    model.embedding.padding_token = (*padding + vocabulary) % vocabulary;
  }
  model.head = {norm("norm"), flag("tie_word_embeddings")};
  model.max_positions = max_positions;
  return model;
}

nn::AttentionSpec DecoderConfig::attention(std::shared_ptr<const nn::RopeSpec> rope,
                                           bool bias) const {
  const int64_t queries = heads * head_dim;
  const int64_t keys = key_value_heads * head_dim;
  return {.heads = heads,
          .key_value_heads = key_value_heads,
          .head_dim = head_dim,
          .input = {hidden,
                    {{"self_attn.q_proj", queries},
                     {"self_attn.k_proj", keys},
                     {"self_attn.v_proj", keys}},
                    bias,
                    deviation_},
          .output = {queries, {{"self_attn.o_proj", hidden}}, bias, deviation_},
          .rope = std::move(rope),
          .scale = 1 / std::sqrt(static_cast<double>(head_dim)),
          .dropout = read_fraction(*this, "attention_dropout", 0)};
}

nn::MlpSpec DecoderConfig::gated_mlp(const std::string& name, int64_t width,
                                     kernels::Activation activation, bool bias) const {
  return {{hidden, {{name + ".gate_proj", width}, {name + ".up_proj", width}}, bias, deviation_},
          activation,
          {width, {{name + ".down_proj", hidden}}, bias, deviation_}};
}

void DecoderConfig::require_silu() const {
  const std::string curve = find("hidden_act", codec::text()).value_or("silu");
  if (curve != "silu" && curve != "swish") {
    refuse("the activation \"", curve, "\" is not supported. Sluice has silu for this family");
  }
}

nn::MlpSpec DecoderConfig::mlp(bool bias) const {
  require_silu();
  return gated_mlp("mlp", intermediate, kernels::Activation::kSwiGlu, bias);
}

nn::MlpSpec DecoderConfig::mlp_named(const std::string& name, int64_t width) const {
  require_silu();
  return gated_mlp(name, width, kernels::Activation::kSwiGlu, /*bias=*/false);
}

nn::ExpertsSpec DecoderConfig::experts(Architecture& model, int usual_count,
                                       const char* width_key) const {
  using Rule = kernels::RoutingRule;
  require_silu();
  int64_t count = usual_count;
  for (const char* key : {"n_routed_experts", "num_experts", "num_local_experts"}) {
    count = size(key, Rule::kMaxExperts, count);
  }
  const int64_t chosen = size("num_experts_per_tok", std::min<int64_t>(count, Rule::kMaxChosen));
  model.file_layout.experts.emplace();
  if (flag("output_router_logits")) {
    model.router_loss = find("router_aux_loss_coef", codec::number()).value_or(0);
  }
  return {.rule = {.experts = narrow<int>(count),
                   .chosen = narrow<int>(chosen),
                   .normalizes = flag("norm_topk_prob")},
          .hidden = hidden,
          .width = size(width_key, limits::kWidth),
          .deviation = deviation_};
}

bool DecoderConfig::has_experts(int64_t layer) const {
  const auto dense = find("mlp_only_layers", codec::list_of(codec::integer(0), "a list of layers"));
  return (layer + 1) % size("decoder_sparse_step", limits::kLayers, 1) == 0 &&
         (!dense || std::ranges::count(*dense, layer) == 0);
}

nn::MlpSpec DecoderConfig::gelu_mlp() const {
  const std::string curve = find("hidden_activation", codec::text()).value_or("gelu_pytorch_tanh");
  if (curve != "gelu_pytorch_tanh" && curve != "gelu_new") {
    refuse("the activation \"", curve,
           "\" is not supported. Sluice has gelu_pytorch_tanh for this family");
  }
  return gated_mlp("mlp", intermediate, kernels::Activation::kGeGluTanh, /*bias=*/false);
}

nn::LayerSpec DecoderConfig::pre_norm_layer(const nn::AttentionSpec& attention,
                                            const nn::SublayerSpec& mlp) const {
  return {{norm("input_layernorm"), attention}, {norm("post_attention_layernorm"), mlp}};
}

std::shared_ptr<const nn::RopeSpec> DecoderConfig::rope(Architecture& model,
                                                        bool may_be_partial) const {
  RopeShape shape = rope_shape();
  shape.may_be_partial = may_be_partial;
  return read_rope(*this, shape, model);
}

bool DecoderConfig::slides(int64_t layer, bool usual) const {
  const Json types = raw("layer_types");
  if (types.is_null()) return usual;
  if (!types.is_array() || layer >= std::ssize(types) ||
      (types[layer] != "sliding_attention" && types[layer] != "full_attention")) {
    refuse("layer_types does not say of layer ", layer,
           " whether it has full_attention or sliding_attention");
  }
  return types[layer] == "sliding_attention";
}

Architecture text_model_of(const formats::ModelConfig& config, const char* usual_type) {
  const formats::ModelConfig text =
      config.section("text_config").with_defaults({{"model_type", usual_type}});
  if (text.mentions("text_config")) text.refuse("it has a text_config of its own");
  Architecture model = architecture_of(text);
  if (!model.file_layout.renamed.empty() || model.experts() != nullptr) {
    text.refuse("expected a dense text model");
  }
  // Published models that leave the key out rely on the text model's.
  model.head.tied = config.flag("tie_word_embeddings", model.head.tied);
  model.prefix = "model.language_model.";
  model.file_layout = {
      .renamed = {{model.prefix, "language_model.model."}, {"lm_head.", "language_model.lm_head."}},
      .other_parts = {"vision_tower", "multi_modal_projector"}};
  model.config_for_export = [of_text = model.config_for_export, tied = model.head.tied](
                                Json whole, std::optional<int64_t> longer_rows) {
    whole["text_config"] = of_text(whole.value("text_config", Json::object()), longer_rows);
    whole["tie_word_embeddings"] = tied;
    return whole;
  };
  return model;
}

}  // namespace sluice::models
