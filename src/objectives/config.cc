#include "src/objectives/config.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::objectives {
namespace {

Codec<RewardConfig> reward_codec() {
  using Kind = RewardConfig::Kind;
  const auto read = [](const Json& json) -> std::optional<RewardConfig> {
    if (json == "number") return RewardConfig{Kind::kNumber};
    if (json == "exact") return RewardConfig{Kind::kExact};
    if (json == "function") return RewardConfig{Kind::kFunction};
    if (json.size() != 1 || !json.contains("command")) return std::nullopt;
    const auto words = codec::list_of(codec::text(), "").read(json["command"]);
    if (!words || words->empty()) return std::nullopt;
    return RewardConfig{Kind::kCommand, *words};
  };
  const auto write = [](const RewardConfig& reward) {
    if (reward.kind == Kind::kCommand) return Json{{"command", Json(reward.command)}};
    if (reward.kind == Kind::kFunction) return Json("function");
    return Json(reward.kind == Kind::kNumber ? "number" : "exact");
  };
  return {R"(number, exact, or {"command": ["PROGRAM", "ARGUMENT", ...]})", read, write};
}

bool applies(const std::string& key, ObjectiveType type) {
  const std::string_view name = std::string_view(key).substr(key.find('.') + 1);
  if (name == "type" || name == "router_loss") return true;
  if (name == "beta" || name.starts_with("mixup")) return type != ObjectiveType::kLm;
  const bool of_dpo = name == "loss" || name == "label_smoothing";
  return type == (of_dpo ? ObjectiveType::kDpo : ObjectiveType::kGrpo);
}

// A setting that would have no effect is more likely a mistake in objective.type.
void refuse_idle_keys(ObjectiveConfig given) {
  ObjectiveConfig usual;
  Fields fields;
  Fields defaults;
  given.declare(fields);
  usual.declare(defaults);
  for (size_t i = 0; i < fields.all().size(); ++i) {
    const Fields::Field& field = fields.all()[i];
    if (applies(field.key, given.type) || field.write() == defaults.all()[i].write()) continue;
    throw InputError(field.key, " is set, but objective.type is ", name_of(given.type),
                     ", which has no use for it. Change one of them");
  }
}

}  // namespace

void ObjectiveConfig::declare(Fields& fields) {
  fields.add("objective.type", type, codec::choice<ObjectiveType>(),
             "The next token's loss, preference pairs, or rewards for sampled completions");
  fields.add("objective.router_loss", router_loss, codec::or_auto(codec::number()),
             "The weight of the experts' balancing loss; auto is the model's own if its config "
             "sets output_router_logits, and else 0");
  fields.add("objective.beta", given_beta, codec::or_auto(codec::number()),
             "How closely to keep to the reference model; auto is 0.1 for DPO and 0.04 for GRPO");
  fields.add("objective.mixup_alpha", mixup_alpha, codec::number({.max = 1}),
             "Moves the reference model this share of the way to the trained one; 0 leaves it");
  fields.add("objective.mixup_every", mixup_every,
             codec::or_else(codec::integer(1), "epoch", "epoch"), "Steps between those moves");
  fields.add("objective.loss", loss, codec::choice<PreferenceLoss>(), "DPO's loss");
  fields.add("objective.label_smoothing", label_smoothing,
             codec::number({.max = 0.5, .excludes_max = true}),
             "The share of DPO's pairs that is taken to be the wrong way round");
  fields.add("objective.group_size", group_size, codec::integer(2, 1 << 16),
             "GRPO's completions for each prompt; train.global_batch counts completions");
  fields.add("objective.updates_per_rollout", updates_per_rollout, codec::integer(1, 1024),
             "Steps that GRPO takes on each batch of completions");
  fields.add("objective.clip_eps", clip_eps, codec::number({.max = 1, .excludes_min = true}),
             "How far from 1 GRPO's probability ratio may still gain");
  fields.add(
      "objective.reward", reward, reward_codec(),
      "Compares a completion's final value or its text with the answer's, or asks a program");
  fields.add("objective.reward_timeout", reward_timeout, codec::duration(),
             "The longest that the program may take for one rank's completions");
  fields.add("objective.reward_secrets", reward_secrets,
             codec::list_of(codec::text(), "a variable's name, or a list of them"),
             "Variables that the program gets although they look like tokens or keys");
  sampling.declare(fields, "objective");
}

void ObjectiveConfig::validate(int64_t global_batch, bool lora) const {
  refuse_idle_keys(*this);
  const auto require = [](bool holds, const auto&... otherwise) {
    if (!holds) throw InputError(otherwise...);
  };
  require(type != ObjectiveType::kDpo || beta() > 0, "objective.beta is 0; DPO needs it above 0");
  require(loss != PreferenceLoss::kIpo || label_smoothing == 0,
          "objective.label_smoothing is set, but the ipo loss has none. Remove one of them");
  require(mixup_alpha > 0 || !mixup_every,
          "objective.mixup_every is set, but objective.mixup_alpha is 0. Set that too");
  require(mixup_alpha == 0 || has_reference(),
          "objective.mixup_alpha is set, but with objective.beta at 0 there is no reference model");
  require(mixup_alpha == 0 || !lora, "objective.mixup_alpha is set, but under LoRA the reference ",
          "model is the frozen base. Remove it, or train all weights");
  if (type != ObjectiveType::kGrpo) return;
  require(global_batch % group_size == 0, "train.global_batch is ", global_batch,
          "; it counts completions, so expected a multiple of objective.group_size, ", group_size);
  require(sampling.temperature > 0 && sampling.top_k != 1, "objective.temperature is 0 or ",
          "objective.top_k is 1, so a group's completions would all be the same. Raise it");
}

double ObjectiveConfig::beta() const {
  if (type == ObjectiveType::kLm) return 0;
  return given_beta.value_or(type == ObjectiveType::kDpo ? 0.1 : 0.04);
}

plan::ShadowWeights ObjectiveConfig::shadow_weights(bool lora) const {
  if (mixup_alpha > 0) return plan::ShadowWeights::kMixed;
  const bool needed = type == ObjectiveType::kGrpo && has_reference() && !lora;
  return needed ? plan::ShadowWeights::kFixed : plan::ShadowWeights::kNone;
}

data::RecordUse ObjectiveConfig::record_use() const {
  constexpr std::array kUses{data::RecordUse::kSequences, data::RecordUse::kPairs,
                             data::RecordUse::kPrompts};
  return kUses.at(static_cast<size_t>(type));
}

}  // namespace sluice::objectives
