// GPT-2: learned positions, layer norms, biases everywhere, and matrices stored the other way
// round.
#include <cmath>

#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {
namespace {

kernels::Activation gpt2_activation(const formats::ModelConfig& config) {
  const auto curve = config.find("activation_function", codec::text()).value_or("gelu_new");
  if (curve == "gelu") return kernels::Activation::kGelu;
  if (curve == "gelu_new" || curve == "gelu_pytorch_tanh") return kernels::Activation::kGeluTanh;
  config.refuse("the activation \"", curve, "\" is not supported. Sluice has gelu, gelu_new ",
                "and gelu_pytorch_tanh for GPT-2");
}

}  // namespace

Architecture gpt2(const formats::ModelConfig& given) {
  // transformers accepts the common name for each of GPT-2's own.
  const auto size = [&](const char* own, const char* common, int64_t most, int64_t usual) {
    return given.find(given.mentions(common) ? common : own, codec::integer(1, most))
        .value_or(usual);
  };
  const int64_t layers = size("n_layer", "num_hidden_layers", limits::kLayers, 12);
  const int64_t hidden = size("n_embd", "hidden_size", limits::kWidth, 768);
  const int64_t inner = size("n_inner", "n_inner", limits::kWidth, 4 * hidden);
  const int64_t heads = size("n_head", "num_attention_heads", limits::kHeads, 12);
  if (hidden % heads != 0) given.refuse(heads, " heads do not divide the hidden size ", hidden);
  const int64_t head_dim = hidden / heads;

  const auto norm = [&](const char* name) {
    return nn::NormSpec{name, hidden, kernels::NormKind::kLayer,
                        read_fraction(given, "layer_norm_epsilon", 1e-5)};
  };
  // The projections into the residual stream start smaller, the more of them there are.
  const float deviation = read_deviation(given);
  const float smaller = deviation / std::sqrt(static_cast<float>(2 * layers));
  const auto linear = [](const char* name, int64_t inputs, int64_t outputs, float spread) {
    return nn::LinearSpec{inputs, {{name, outputs}}, /*bias=*/true, spread, /*transposed=*/true};
  };

  Architecture model;
  model.prefix = "transformer.";
  model.layer_list = "h";
  model.max_positions = size("n_positions", "max_position_embeddings", limits::kPositions, 1024);
  model.longer_rows_work = false;
  model.embedding = {.name = "wte",
                     .vocabulary = size("vocab_size", "vocab_size", limits::kVocabulary, 50257),
                     .hidden = hidden,
                     .deviation = deviation,
                     .positions = {{"wpe", model.max_positions}},
                     .dropout = read_fraction(given, "embd_pdrop", 0.1)};
  model.head = {norm("ln_f"), given.flag("tie_word_embeddings", true)};

  nn::AttentionSpec attention{.heads = heads,
                              .key_value_heads = heads,
                              .head_dim = head_dim,
                              .input = linear("attn.c_attn", hidden, 3 * hidden, deviation),
                              .output = linear("attn.c_proj", hidden, hidden, smaller),
                              .dropout = read_fraction(given, "attn_pdrop", 0.1)};
  const nn::MlpSpec mlp{linear("mlp.c_fc", hidden, inner, deviation), gpt2_activation(given),
                        linear("mlp.c_proj", inner, hidden, smaller)};
  const float dropout = read_fraction(given, "resid_pdrop", 0.1);
  const double scale = given.flag("scale_attn_weights", true) ? 1 / std::sqrt(head_dim) : 1;
  const bool by_depth = given.flag("scale_attn_by_inverse_layer_idx");
  for (int64_t depth = 1; depth <= layers; ++depth) {
    attention.scale = scale / static_cast<double>(by_depth ? depth : 1);
    model.layers.push_back({{.pre_norm = norm("ln_1"), .sublayer = attention, .dropout = dropout},
                            {.pre_norm = norm("ln_2"), .sublayer = mlp, .dropout = dropout}});
  }
  return model;
}

}  // namespace sluice::models::families
