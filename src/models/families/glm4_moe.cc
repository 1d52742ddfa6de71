// GLM-4.5 and its successors: a few dense layers, and then experts beside a shared one. They are
// chosen by sigmoid scores with a bias, from the best groups.
#include <utility>

#include "src/models/decoder_config.h"
#include "src/models/families.h"

namespace sluice::models::families {
namespace {

kernels::RoutingRule with_sigmoid_and_groups(kernels::RoutingRule rule,
                                             const DecoderConfig& config) {
  rule.score = kernels::RoutingRule::Score::kSigmoid;
  rule.scale = static_cast<float>(config.positive("routed_scaling_factor").value_or(1));
  rule.groups = narrow<int>(config.size("n_group", kernels::RoutingRule::kMaxChosen, 1));
  rule.chosen_groups = narrow<int>(config.size("topk_group", rule.groups, 1));
  const int each = rule.experts / rule.groups;
  if (rule.experts % rule.groups != 0 || each < 2 || rule.chosen > each * rule.chosen_groups) {
    config.refuse("n_group and topk_group do not suit a choice of ", rule.chosen, " among ",
                  rule.experts, " experts");
  }
  return rule;
}

}  // namespace

Architecture glm4_moe(const formats::ModelConfig& given) {
  const Json defaults{{"num_key_value_heads", 8},      {"max_position_embeddings", 131072},
                      {"rms_norm_eps", 1e-5},          {"partial_rotary_factor", 0.5},
                      {"moe_intermediate_size", 1408}, {"num_experts_per_tok", 8},
                      {"norm_topk_prob", true}};
  const DecoderConfig config(given, defaults);
  Architecture model = config.outline();
  nn::AttentionSpec attention = config.attention(config.rope(model, /*may_be_partial=*/true));
  attention.input.bias = config.flag("attention_bias");
  if (config.flag("use_qk_norm")) attention.norms = config.norms_of_each_head();

  nn::ExpertsSpec experts = config.experts(model, 128, "moe_intermediate_size");
  experts.rule = with_sigmoid_and_groups(experts.rule, config);
  experts.choice_bias = "e_score_correction_bias";
  experts.shared = config.mlp_named("mlp.shared_experts",
                                    experts.width * config.size("n_shared_experts", 64, 1));
  const int64_t dense = config.find("first_k_dense_replace", codec::integer(0)).value_or(1);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    model.layers.push_back(layer < dense ? config.pre_norm_layer(attention, config.mlp())
                                         : config.pre_norm_layer(attention, experts));
  }

  // As in transformers, the layers that predict further tokens are left out.
  model.config_for_export = [edit = model.config_for_export](Json saved,
                                                             std::optional<int64_t> longer_rows) {
    saved["num_nextn_predict_layers"] = 0;
    return edit(std::move(saved), longer_rows);
  };
  return model;
}

}  // namespace sluice::models::families
