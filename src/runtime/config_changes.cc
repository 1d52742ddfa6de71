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

// A key in the other version's spelling would be ignored, or would hide what the config has.
Json in_own_spelling(const Json& config, const std::string& key, Json value) {
  const Json parameters = config.value("rope_parameters", Json());
  const bool is_of_5 = parameters.is_object() && config.value("rope_scaling", Json()).empty();
  if (key == "rope_theta" && is_of_5 && parameters.contains(key))
    return {{key, value}, {"rope_parameters", {{key, value}}}};
  if ((key != "rope_scaling" && key != "rope_parameters") || !value.is_object() ||
      parameters.contains("full_attention")) {
    return {{key, value}};
  }
  if (value.contains("type")) value.emplace("rope_type", Json(value["type"]));
  return {{is_of_5 ? "rope_parameters" : "rope_scaling", value}};
}

// It may be one that was left at its default, so that is no error.
void warn_if_unknown(const Json& config, const std::string& key) {
  if (config.contains(key) || key == "rope_scaling" || key == "rope_parameters") return;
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
    warn_if_unknown(part, key);
    part.merge_patch(in_own_spelling(part, key, value));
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
  if (text.contains(kSecond) && text[kSecond] == text.value("vocab_size", Json())) text[kSecond] = size;
  text.merge_patch({{"vocab_size", size}});
  return config;
}

}  // namespace sluice::runtime
