#include "src/runtime/config_changes.h"

#include <algorithm>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/fields.h"
#include "sluice/core/log.h"

namespace sluice::runtime {
namespace {

bool has_text_config(const Json& config) { return config.value("text_config", Json()).is_object(); }

// RoPE's settings may stand in up to three places, and one that stayed as it was could hide the
// rest.
void amend_rope(Json& config, const std::string& key, const Json& value) {
  Json change = value;
  if (key == "rope_theta") change = {{key, value}};
  if (change.is_null()) change = {{"rope_type", "default"}};
  if (!change.is_object() || change.contains("full_attention") ||
      change.contains("sliding_attention"))
    return config.merge_patch({{key, value}});
  if (change.contains("type")) change.emplace("rope_type", Json(change["type"]));
  if (change.contains("rope_theta")) config["rope_theta"] = change["rope_theta"];

  const bool has_parameters = config.value("rope_parameters", Json()).is_object();
  if (has_parameters) {
    Json& all = config["rope_parameters"];
    (all.contains("full_attention") ? all["full_attention"] : all).merge_patch(change);
  }
  const bool scales = change.size() > change.count("rope_theta");
  if (!config.value("rope_scaling", Json()).empty() || (scales && !has_parameters))
    config["rope_scaling"].merge_patch(change);
  if (change.value("rope_type", Json()) == "default") config.erase("rope_scaling");
}

// It may be one that was left at its default, so that is no error.
void warn_if_unknown(const Json& config, const std::string& key) {
  if (config.contains(key)) return;
  std::vector<std::string> known;
  for (const auto& [name, value] : config.items()) known.push_back(name);
  const std::optional<std::string> guess = nearest(key.substr(0, 200), known);
  log::warning("model.config has ", to_text(key), ", which the model's config does not",
               guess ? str(". Did you mean ", *guess, "?") : "");
}

}  // namespace

Json amended(Json config, const Json& asked) {
  // An override such as model.config.rope_scaling.factor=4 gives a key with dots.
  Json nested = Json::object();
  for (const auto& [key, value] : asked.items()) {
    std::string pointer = "/" + key;
    std::ranges::replace(pointer, '.', '/');
    nested[Json::json_pointer(pointer)] = value;
  }
  for (const auto& [key, value] : nested.items()) {
    const bool is_of_text =
        has_text_config(config) && (config["text_config"].contains(key) || !config.contains(key));
    Json& part = is_of_text ? config["text_config"] : config;
    if (key == "rope_theta" || key == "rope_scaling" || key == "rope_parameters") {
      amend_rope(part, key, value);
      continue;
    }
    warn_if_unknown(part, key);
    part.merge_patch({{key, value}});
  }
  return config;
}

Json changes_between(const Json& base, const Json& changed) {
  Json changes = Json::object();
  for (const Json* config : {&changed, &base}) {
    for (const auto& [key, ignored] : config->items()) {
      const Json value = changed.value(key, Json());
      if (value != base.value(key, Json())) changes[key] = value;
    }
  }
  return changes;
}

Json with_changes(Json base, const Json& changes) {
  for (const auto& [key, value] : changes.items()) {
    base[key] = value;
    if (value.is_null()) base.erase(key);
  }
  return base;
}

std::optional<int64_t> vocabulary_in(const Json& config) {
  const Json& text = has_text_config(config) ? config["text_config"] : config;
  return codec::integer(1).read(text.value("vocab_size", Json()));
}

Json with_vocabulary(Json config, std::optional<int64_t> vocabulary) {
  const Json size = vocabulary ? Json(*vocabulary) : Json();
  if (has_text_config(config) && config.contains("vocab_size")) config["vocab_size"] = size;
  Json& text = has_text_config(config) ? config["text_config"] : config;
  // Gemma 4 has a second embedding, which every token needs a row of.
  constexpr const char* kSecond = "vocab_size_per_layer_input";
  if (text.contains(kSecond) && text[kSecond] == text.value("vocab_size", Json()))
    text[kSecond] = size;
  text.merge_patch({{"vocab_size", size}});
  return config;
}

}  // namespace sluice::runtime
