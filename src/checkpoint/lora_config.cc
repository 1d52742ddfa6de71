#include "src/checkpoint/lora_config.h"

#include <algorithm>
#include <optional>
#include <set>
#include <sstream>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::checkpoint {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kAllLinear = "all-linear";

// The experts' tensors also answer to the names that their parts have in the files.
Names names_of(const std::string& projection) {
  const std::string module = module_of(projection);
  if (projection.ends_with(kExpertsDown)) return {projection, module, module + ".w2"};
  if (!projection.ends_with(kExpertsUp)) return {projection};
  return {projection,          module,         module + ".gate_proj",
          module + ".up_proj", module + ".w1", module + ".w3"};
}

bool names_projection(const std::string& target, const std::string& projection) {
  return std::ranges::any_of(names_of(projection),
                             [&](const std::string& it) { return is_named_by(it, target); });
}

void require_fit_for_experts(const LoraConfig& lora, const std::string& projection) {
  if (lora.dropout > 0) {
    throw InputError(
        "lora.dropout is set, but PEFT has no dropout for adapters on experts. Set it ",
        "to 0, or leave the experts out, as with lora.targets=q_proj,k_proj,v_proj,o_proj");
  }
  const std::string module = module_of(projection);
  const auto has = [&](const char* name, const char* other_name) {
    return lora.adapts(module + name) || lora.adapts(module + other_name);
  };
  if (projection.ends_with(kExpertsUp) && has(".gate_proj", ".w1") != has(".up_proj", ".w3")) {
    throw InputError(
        "lora.targets has only one of gate_proj and up_proj, but the experts have one ",
        "adapter for the two. Name both or neither");
  }
}

// Sorted, so that the same choice always reads the same.
std::optional<Names> read_names(const Json& json) {
  const std::optional<Names> items = codec::paths().read(json);
  if (!items) return std::nullopt;
  std::set<std::string> names;
  for (std::string item : *items) {
    std::ranges::replace(item, ',', ' ');
    std::istringstream words(item);
    for (std::string name; words >> name;) names.insert(name);
  }
  return Names(names.begin(), names.end());
}

std::optional<Names> read_targets(const Json& json) {
  const std::optional<Names> names = read_names(json);
  if (!names || names->empty()) return std::nullopt;
  return names == Names{kAllLinear} ? Names() : names;
}

Codec<std::vector<int64_t>> token_ids() {
  using Ids = std::vector<int64_t>;
  const auto read = [](const Json& json) -> std::optional<Ids> {
    const std::optional<Ids> listed = codec::list_of(codec::integer(0), "").read(json);
    if (!listed || std::ssize(*listed) > LoraConfig::kMaxTokens) return std::nullopt;
    const std::set ids(listed->begin(), listed->end());
    return Ids(ids.begin(), ids.end());
  };
  return {str("a list of up to ", format_count(LoraConfig::kMaxTokens), " tokens' ids"), read,
          [](const Ids& ids) { return Json(ids); }};
}

}  // namespace

bool is_named_by(const std::string& name, const std::string& target) {
  return name == target || name.ends_with("." + target);
}

void LoraConfig::declare(Fields& fields) {
  const Codec<Names> names{
      "all-linear, or names in a list or with commas between them", read_targets,
      [](const Names& list) { return list.empty() ? Json(kAllLinear) : Json(list); }};
  fields.add_optional_section(
      "lora", enabled, "Freezes the model and trains adapters; {} or any lora key asks for it");
  fields.add("lora.rank", rank, codec::integer(1, kMaxRank), "The rank of each adapter");
  fields.add("lora.alpha", alpha, codec::number({.max = 1e6, .excludes_min = true}),
             "An adapter's output is scaled by alpha / rank");
  fields.add("lora.dropout", dropout, codec::number({.max = 1, .excludes_max = true}),
             "The probability of dropout on an adapter's input");
  fields.add("lora.targets", targets, names,
             "The projections of each layer that get an adapter, such as q_proj,v_proj");
  fields.add("lora.train_tokens", tokens, codec::or_auto(token_ids()),
             "Tokens whose rows of the embedding and the head are trained too; auto takes the "
             "chats' special tokens if the base does not stop at the end of a turn");
  fields.add("lora.rslora", rank_stabilized, codec::boolean(),
             "Scales by alpha / sqrt(rank) instead, which suits high ranks");
  fields.add("lora.train_also", train_also,
             Codec<Names>{"names in a list or with commas between them", read_names,
                          [](const Names& list) { return Json(list); }},
             "Modules that are trained whole beside the adapters, such as embed_tokens,lm_head");
  fields.add("lora.start_from", start_from, codec::or_null(codec::text()),
             "An adapter to go on training, which also gives the base, the rank and the targets");
}

bool LoraConfig::trains_whole(const std::string& module) const {
  return enabled &&
         std::ranges::any_of(train_also, [&](const auto& it) { return module.ends_with(it); });
}

void LoraConfig::train_tokens(const std::vector<int64_t>& ids) {
  std::set all(ids.begin(), ids.end());
  if (tokens) all.insert(tokens->begin(), tokens->end());
  if (std::ssize(all) > kMaxTokens) {
    throw InputError("LoRA would train the rows of ", format_count(std::ssize(all)), " tokens, ",
                     "and can train ", format_count(kMaxTokens), ". Train all weights instead");
  }
  tokens.emplace(all.begin(), all.end());
}

bool LoraConfig::adapts(const std::string& projection) const {
  const auto matches = [&](const std::string& it) { return names_projection(it, projection); };
  return enabled && (targets.empty() || std::ranges::any_of(targets, matches));
}

Names LoraConfig::resolve_targets(const Names& projections) const {
  std::set<std::string> all;
  for (const std::string& name : projections) all.insert(name.substr(name.rfind('.') + 1));
  for (const std::string& target : targets) {
    const auto matches = [&](const std::string& it) { return names_projection(target, it); };
    if (std::ranges::none_of(projections, matches)) {
      throw InputError("lora.targets has ", to_text(target), ", which is not a projection of this ",
                       "model's layers; expected ", kAllLinear, " alone, or some of ", join(all));
    }
  }
  if (std::ranges::none_of(projections, is_of_experts)) {
    return targets.empty() ? Names(all.begin(), all.end()) : targets;
  }
  // In a mixture, PEFT would take a short name to mean the experts too, and at another rank.
  Names adapted;
  for (const std::string& projection : projections) {
    if (!adapts(projection)) continue;
    if (is_of_experts(projection)) require_fit_for_experts(*this, projection);
    adapted.push_back(projection);
  }
  return adapted;
}

}  // namespace sluice::checkpoint
