#include "src/objectives/config.h"

#include <algorithm>
#include <map>
#include <regex>
#include <string_view>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::objectives {
namespace {

using RewardKind = RewardConfig::Kind;

std::optional<RewardConfig> reward_called(const std::string& name) {
  if (name == "number") return RewardConfig{RewardKind::kNumber};
  if (name == "exact") return RewardConfig{RewardKind::kExact};
  if (name == "function") return RewardConfig{RewardKind::kProgram};
  if (!std::regex_match(name, std::regex(R"(.+:[^\s:"'{}\[\]]+)"))) return std::nullopt;
  return RewardConfig{.kind = RewardKind::kFunction, .function = name};
}

// The reverse of that.
std::string spelled(const RewardConfig& reward) {
  if (reward.kind == RewardKind::kFunction) return reward.function;
  constexpr std::array kWords{"number", "exact", "command", "", "function"};
  return kWords.at(static_cast<size_t>(reward.kind));
}

std::optional<RewardConfig> read_reward(const Json& json) {
  if (json.is_string()) return reward_called(json);
  if (!json.is_object() || json.contains("function") == json.contains("command"))
    return std::nullopt;
  std::optional<RewardConfig> reward;
  if (const Json name = json.value("function", Json()); name.is_string()) {
    reward = reward_called(name);
  } else if (const auto words = codec::paths().read(json.value("command", Json()));
             words && !words->empty()) {
    reward = {RewardKind::kCommand, *words};
  }
  if (!reward) return std::nullopt;
  for (const auto& [key, value] : json.items()) {
    if (key == "weight" && value.is_number()) {
      reward->weight = value;
    } else if (key == "name" && codec::text().read(value)) {
      reward->name = value;
    } else if (key != "function" && key != "command") {
      return std::nullopt;
    }
  }
  return reward;
}

Json write_reward(const RewardConfig& reward) {
  const bool is_command = reward.kind == RewardKind::kCommand;
  Json json = Json::object();
  json[is_command ? "command" : "function"] =
      is_command ? Json(reward.command) : Json(spelled(reward));
  if (reward.weight != 1) json["weight"] = reward.weight;
  if (reward.name) json["name"] = *reward.name;
  const bool is_a_word = json.size() == 1 && !is_command && reward.kind != RewardKind::kFunction;
  return is_a_word ? json["function"] : json;
}

Codec<std::vector<RewardConfig>> rewards_codec() {
  using List = std::vector<RewardConfig>;
  const auto read = [](const Json& json) -> std::optional<List> {
    List rewards;
    for (const Json& item : json.is_array() ? json : Json::array({json})) {
      const std::optional<RewardConfig> reward = read_reward(item);
      if (!reward) return std::nullopt;
      rewards.push_back(*reward);
    }
    return rewards.empty() ? std::nullopt : std::optional(rewards);
  };
  const auto write = [](const List& rewards) {
    Json list = Json::array();
    for (const RewardConfig& reward : rewards) list.push_back(write_reward(reward));
    return list.size() == 1 ? list[0] : list;
  };
  return {
      R"(number, exact, {"function": "FILE.py:NAME"}, {"command": ["PROGRAM", "ARGUMENT", ...]}, )"
      "or a list of them. An object may have a weight and a name",
      read, write};
}

// Why a key has no effect under these settings, if it has none.
std::optional<std::string> idleness(const std::string& key, const ObjectiveConfig& config) {
  const std::string_view name = std::string_view(key).substr(key.find('.') + 1);
  if (name == "type" || name == "router_loss" || name == "loss") return std::nullopt;
  const std::map<std::string_view, std::vector<Loss>> of_some_losses{
      {"label_smoothing", {Loss::kSigmoid, Loss::kSimpo}},
      {"simpo_gamma", {Loss::kSimpo}},
      {"desirable_weight", {Loss::kKto}},
      {"undesirable_weight", {Loss::kKto}}};
  const auto losses = of_some_losses.find(name);
  const bool of_both = name == "beta" || name.starts_with("mixup");
  const ObjectiveType type =
      losses != of_some_losses.end() ? ObjectiveType::kDpo : ObjectiveType::kGrpo;
  if (of_both ? config.type == ObjectiveType::kLm : config.type != type)
    return str("objective.type is ", name_of(config.type), ", which has no use for it");
  if (losses != of_some_losses.end() && std::ranges::count(losses->second, config.loss()) == 0)
    return str("the ", name_of(config.loss()), " loss has none");
  return std::nullopt;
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
    const std::optional<std::string> why = idleness(field.key, given);
    if (!why || field.write() == defaults.all()[i].write()) continue;
    throw InputError(field.key, " is set, but ", *why, ". Change one of them");
  }
}

}  // namespace

void ObjectiveConfig::declare(Fields& fields) {
  fields.add("objective.type", type, codec::choice<ObjectiveType>(),
             "The next token's loss, preference pairs, or rewards for sampled completions");
  fields.add("objective.router_loss", router_loss, codec::or_auto(codec::number()),
             "The weight of the experts' balancing loss; auto is the model's own if its config "
             "sets output_router_logits, and else 0");
  fields.add("objective.loss", given_loss, codec::or_auto(codec::choice<Loss>()),
             "The first five are for preferences, and the rest for GRPO; auto is sigmoid or dapo");
  fields.add("objective.beta", given_beta, codec::or_auto(codec::number()),
             "The loss's beta, which mostly says how closely to keep to the reference model; auto "
             "is 0.1 for preferences, 0.04 for dapo, and else 0");
  fields.add("objective.mixup_alpha", mixup_alpha, codec::number({.max = 1}),
             "Moves the reference model this share of the way to the trained one; 0 leaves it");
  fields.add("objective.mixup_every", mixup_every,
             codec::or_else(codec::integer(1), "epoch", "epoch"), "Steps between those moves");
  fields.add("objective.label_smoothing", label_smoothing,
             codec::number({.max = 0.5, .excludes_max = true}),
             "The share of DPO's pairs that is taken to be the wrong way round");
  fields.add("objective.simpo_gamma", simpo_gamma, codec::number(), "The margin that SimPO seeks");
  fields.add("objective.desirable_weight", desirable_weight, codec::number(),
             "The weight of a good answer under KTO");
  fields.add("objective.undesirable_weight", undesirable_weight, codec::number(),
             "The weight of a bad answer under KTO");
  fields.add("objective.group_size", group_size, codec::integer(2, 1 << 16),
             "GRPO's completions for each prompt; train.global_batch counts completions");
  fields.add("objective.updates_per_rollout", updates_per_rollout, codec::integer(1, 1024),
             "Steps that GRPO takes on each batch of completions");
  fields.add("objective.clip_eps", clip_eps, codec::number({.max = 1, .excludes_min = true}),
             "GRPO clips the probability ratio at 1 minus this");
  fields.add("objective.clip_eps_high", clip_eps_high,
             codec::or_auto(codec::number({.excludes_min = true})),
             "GRPO clips the probability ratio at 1 plus this; auto is objective.clip_eps");
  fields.add(
      "objective.scale_rewards", scale_rewards, codec::or_auto(codec::boolean()),
      "Divides advantages by their group's standard deviation; auto is true but for dr_grpo");
  fields.add("objective.reward", rewards, rewards_codec(),
             "What a completion earns: by its final value or its text, from a Python function, or "
             "from a program");
  fields.add("objective.reward_timeout", reward_timeout, codec::duration(),
             "The longest that a call of the functions, or of a program, may take");
  fields.add("objective.reward_secrets", reward_secrets,
             codec::list_of(codec::text(), "a variable's name, or a list of them"),
             "Environment variables that rewards may see, although they look like secrets");
  fields.add("objective.log_completions", log_completions, codec::integer(0),
             "How many completions of each rollout go to completions.jsonl");
  sampling.declare(fields, "objective");
}

void ObjectiveConfig::validate(int64_t global_batch, bool is_base_reference) const {
  refuse_idle_keys(*this);
  const auto require = [](bool holds, const auto&... otherwise) {
    if (!holds) throw InputError(otherwise...);
  };
  // The config.json of every run of 0.1.0 says sigmoid, so that stands for auto.
  require(given_loss.value_or(Loss::kSigmoid) == Loss::kSigmoid || given_loss == loss(),
          "objective.loss is ", name_of(given_loss.value_or(loss())), ", but objective.type is ",
          name_of(type), ". Set that to ", given_loss >= Loss::kDapo ? "grpo" : "dpo");
  require(type != ObjectiveType::kDpo || beta() > 0, "objective.beta is 0; DPO needs it above 0");
  require(loss() != Loss::kKto || global_batch > 1, "train.global_batch is 1, but the kto loss ",
          "compares a step's answers with each other. Raise it");
  require(mixup_alpha > 0 || !mixup_every,
          "objective.mixup_every is set, but objective.mixup_alpha is 0. Set that too");
  require(mixup_alpha == 0 || has_reference(), "objective.mixup_alpha is set, but ",
          beta() == 0 ? "with objective.beta at 0" : str("under the ", name_of(loss()), " loss"),
          " there is no reference model");
  require(mixup_alpha == 0 || !is_base_reference,
          "objective.mixup_alpha is set, but under LoRA the reference ",
          "model is the frozen base. Remove it, or train all weights");
  if (type != ObjectiveType::kGrpo) return;
  require(global_batch % group_size == 0, "train.global_batch is ", global_batch,
          "; it counts completions, so expected a multiple of objective.group_size, ", group_size);
  require(sampling.temperature > 0 && sampling.top_k != 1, "objective.temperature is 0 or ",
          "objective.top_k is 1, so a group's completions would all be the same. Raise it");
}

Loss ObjectiveConfig::loss() const {
  const Loss given = given_loss.value_or(Loss::kSigmoid);
  if (type == ObjectiveType::kGrpo) return std::max(given, Loss::kDapo);
  return type == ObjectiveType::kDpo && given < Loss::kDapo ? given : Loss::kSigmoid;
}

double ObjectiveConfig::beta() const {
  if (type == ObjectiveType::kLm) return 0;
  if (type == ObjectiveType::kDpo) return given_beta.value_or(0.1);
  return given_beta.value_or(loss() == Loss::kDapo ? 0.04 : 0);
}

bool ObjectiveConfig::has_reference() const {
  return beta() > 0 && loss() != Loss::kOrpo && loss() != Loss::kSimpo;
}

bool ObjectiveConfig::has_reward(RewardConfig::Kind kind) const {
  return type == ObjectiveType::kGrpo && std::ranges::count(rewards, kind, &RewardConfig::kind) > 0;
}

std::vector<std::string> ObjectiveConfig::reward_names() const {
  std::vector<std::string> names;
  for (const RewardConfig& reward : rewards) {
    const std::string whole = spelled(reward);
    const std::string usual = reward.name.value_or(whole.substr(whole.rfind(':') + 1));
    std::string name = usual;
    for (int copy = 2; std::ranges::count(names, name) > 0; ++copy) name = str(usual, "_", copy);
    names.push_back(name);
  }
  return names;
}

plan::ShadowWeights ObjectiveConfig::shadow_weights(bool is_base_reference) const {
  if (mixup_alpha > 0) return plan::ShadowWeights::kMixed;
  const bool needed = type == ObjectiveType::kGrpo && has_reference() && !is_base_reference;
  return needed ? plan::ShadowWeights::kFixed : plan::ShadowWeights::kNone;
}

data::RecordUse ObjectiveConfig::record_use() const {
  if (loss() == Loss::kKto) return data::RecordUse::kVerdicts;
  constexpr std::array kUses{data::RecordUse::kSequences, data::RecordUse::kPairs,
                             data::RecordUse::kPrompts};
  return kUses.at(static_cast<size_t>(type));
}

}  // namespace sluice::objectives
