#include "src/data/chat_template.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <iomanip>
#include <map>
#include <regex>
#include <set>
#include <sstream>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "sluice/core/text.h"
#include "src/data/named_templates.h"
#include "src/data/sources/files.h"
#include "src/data/tokenizer_files.h"

namespace sluice::data {
namespace {

namespace fs = std::filesystem;

// By name. Transformers takes tool_use for a chat with tools, and otherwise the default.
using Templates = std::map<std::string, std::string>;
constexpr const char* kDefault = "default";
constexpr const char* kToolUse = "tool_use";

constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kSpecialTokensMap = "special_tokens_map.json";
constexpr std::string_view kDateMacro = "{%- macro strftime_now(format) -%}";

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Reading templates

std::string read_template_file(const fs::path& path) {
  constexpr std::string_view kBom = "\xEF\xBB\xBF";
  std::string text = read_file(path, kMiB);
  if (text.starts_with(kBom)) text.erase(0, kBom.size());
  if (text.empty() || valid_utf8(text) != text) {
    throw InputError("the chat template ", path, " is empty, or not in UTF-8");
  }
  return std::regex_replace(text, std::regex("\r\n?"), "\n");
}

// Those under the key chat_template of a JSON file.
Templates templates_in(const fs::path& file) {
  Templates found;
  try {
    // A bare text is a list of one to iterate over, and null an empty one.
    for (const Json& entry : read_json_object(file).value("chat_template", Json())) {
      if (entry.is_object()) {
        found[entry.at("name")] = entry.at("template");
      } else if (!entry.get_ref<const std::string&>().empty()) {
        found[kDefault] = entry;
      }
    }
  } catch (const Json::exception&) {
    throw InputError("chat_template in ", file, " is neither Jinja nor a list of named templates");
  }
  return found;
}

// As in transformers, files of Jinja take the place of all that the config holds.
Templates tokenizers_templates(const std::optional<std::string>& tokenizer) {
  Templates found;
  if (!tokenizer || tokenizer == kByteTokenizer) return found;
  const auto files = tokenizer_files(*tokenizer);
  for (const auto& [name, path] : files) {
    if (!name.ends_with(".jinja")) continue;
    found[name == kChatTemplateFile ? kDefault : path.stem().string()] = read_template_file(path);
  }
  if (!found.empty() || !files.contains(kTokenizerConfig)) return found;
  return templates_in(files.at(kTokenizerConfig));
}

// A model that also sees images may keep its template only in its processor's file.
Templates own_templates(const std::optional<std::string>& tokenizer) {
  Templates found = tokenizers_templates(tokenizer);
  if (!found.empty() || !tokenizer || tokenizer == kByteTokenizer) return found;
  const auto files = tokenizer_files(*tokenizer);
  return files.contains(kProcessorTemplate) ? templates_in(files.at(kProcessorTemplate)) : found;
}

Json added_tokens(const std::string& tokenizer_json) {
  // Only these are kept, because an ordered object takes quadratic time to hold a vocabulary.
  const auto is_wanted = [](int depth, Json::parse_event_t event, const Json& parsed) {
    return depth != 1 || event != Json::parse_event_t::key || parsed == "added_tokens";
  };
  const Json tokenizer = Json::parse(tokenizer_json, is_wanted, /*allow_exceptions=*/false);
  return tokenizer.is_object() ? tokenizer.value("added_tokens", Json()) : Json();
}

// Generation can stop only at a single token. Where the template's usual one is none, the
// tokenizer's end token ends the assistant's turns.
std::string jinja_of(const NamedTemplate& named, const std::optional<std::string>& tokenizer) {
  if (named.end_of_turn == nullptr) return named.jinja;
  const auto path = find_tokenizer_json(tokenizer);
  const Json added = path ? added_tokens(read_file(*path, kGiB)) : Json();
  const bool has_marker = std::any_of(added.begin(), added.end(), [&](const Json& token) {
    return token.value("content", "") == named.end_of_turn;
  });
  return str("{%- set end_of_turn = ", has_marker ? "" : "eos_token or ", "'", named.end_of_turn,
             "' %}\n", named.jinja);
}

Templates templates_in_use(const DataConfig& config, const std::optional<std::string>& tokenizer) {
  if (!config.chat_template) {
    if (Templates own = own_templates(tokenizer); !own.empty()) return own;
  }
  const std::string setting = config.chat_template.value_or("plain");
  std::vector<std::string> names;
  for (const NamedTemplate& named : kNamedTemplates) {
    if (names.emplace_back(named.name) == setting) return {{kDefault, jinja_of(named, tokenizer)}};
  }
  if (contains(setting, "{{")) return {{kDefault, setting}};
  if (std::error_code ignored; !fs::is_regular_file(setting, ignored)) {
    throw InputError("data.chat_template is ", fs::path(setting), "; expected a file of Jinja, ",
                     "Jinja itself, auto, or one of ", join(names), ".", suggest_path(setting));
  }
  return {{kDefault, read_template_file(setting)}};
}

// Fixing a template's inputs
//
// Each is a line ahead of the template, in the plain Jinja that llama.cpp's engine reads too. Jinja
// drops the line end after a tag, so that the lines render as nothing.

std::string as_jinja(const Json& value) {  // NOLINT(misc-no-recursion): parse_json limits the depth
  if (value.is_null()) return "none";
  if (!value.is_structured()) return to_text(value);
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items()) {
    items.push_back((value.is_object() ? to_text(key) + ": " : "") + as_jinja(item));
  }
  return value.is_object() ? "{" + join(items) + "}" : "[" + join(items) + "]";
}

// The caller's own value wins, except over a special token, which transformers always passes.
std::string with_arguments(const std::string& jinja, const Json& arguments) {
  static const std::regex identifier(R"([A-Za-z_]\w*)");
  static const std::regex special_token("(bos|eos|unk|sep|pad|cls|mask)_token");
  std::string lines;
  for (const auto& [name, value] : arguments.items()) {
    if (!std::regex_match(name, identifier) || !contains(jinja, name)) continue;
    const std::string assignment = str("{%- set ", name, " = ", as_jinja(value), " %}");
    const char* unset = name == "tools" || name == "documents" ? "none" : "undefined";
    lines += std::regex_match(name, special_token)
                 ? assignment + "\n"
                 : str("{%- if ", name, " is ", unset, " %}", assignment, "{%- endif %}\n");
  }
  return lines + jinja;
}

bool asks_for_date(const std::string& jinja) {
  return contains(jinja, "strftime_now") && !contains(jinja, kDateMacro);
}

std::tm noon_of(const std::optional<std::string>& date) {
  std::tm day{};
  const std::time_t now = std::time(nullptr);
  localtime_r(&now, &day);
  if (date) std::istringstream(*date) >> std::get_time(&day, "%Y-%m-%d");
  day.tm_hour = 12;
  day.tm_min = day.tm_sec = 0;
  timegm(&day);  // fills in the weekday
  return day;
}

// A macro hides transformers' strftime_now. A template that was saved with one keeps its date,
// unless another is given.
std::string with_date(std::string jinja, const std::optional<std::string>& date) {
  if (const size_t at = jinja.find(kDateMacro); date && at != std::string::npos) {
    jinja.erase(at, jinja.find('\n', at) + 1 - at);
  }
  if (!asks_for_date(jinja)) return jinja;

  static const std::regex any_directive(R"(\{%|%-?[A-Za-z])");  // "{%" only passes over tags
  std::set<std::string> directives{
      std::sregex_token_iterator(jinja.begin(), jinja.end(), any_directive),
      std::sregex_token_iterator()};
  directives.erase("{%");
  const std::tm day = noon_of(date);
  std::string filters;
  for (const std::string& directive : directives) {
    std::array<char, 64> buffer{};
    const std::string value(buffer.data(),
                            std::strftime(buffer.data(), buffer.size(), directive.c_str(), &day));
    filters += str(" | replace('", directive, "', ", to_text(value), ")");
  }
  return str(kDateMacro, "{{ format", filters, " }}{%- endmacro %}\n", jinja);
}

// Saving

Json object_in(const FolderContent& files, const char* name) {
  const auto file = files.find(name);
  if (file == files.end()) return Json::object();
  Json object = parse_json(file->second, name);
  if (!object.is_object()) throw InputError(name, " does not hold an object");
  return object;
}

void set_in(FolderContent& files, const char* name, const char* key, const Json& value) {
  Json object = object_in(files, name);
  object[key] = value;
  files[name] = to_text(object, 2) + "\n";
}

// Transformers prefers the files of Jinja, and llama.cpp's converter tokenizer_config.json.
void save_templates(const Templates& templates, FolderContent& files) {
  std::erase_if(files, [](const auto& file) { return contains(file.first, "chat_template"); });
  Json listed = Json::array();
  for (const auto& [name, jinja] : templates) {
    files[name == kDefault ? kChatTemplateFile : str(kChatTemplateFolder, "/", name, ".jinja")] =
        jinja;
    listed.push_back({{"name", name}, {"template", jinja}});
  }
  if (templates.size() == 1 && templates.contains(kDefault)) listed = templates.at(kDefault);
  if (files.contains(kTokenizerJson)) set_in(files, kTokenizerConfig, "chat_template", listed);
}

// Makes `id` the tokenizer's eos_token, and returns the one that it replaces, or null.
Json replace_end_token(int32_t id, FolderContent& files) {
  if (!files.contains(kTokenizerJson)) return nullptr;
  const Json config = object_in(files, kTokenizerConfig);
  Json token = config.value(Json::json_pointer(str("/added_tokens_decoder/", id)), Json());
  for (const Json& added : added_tokens(files.at(kTokenizerJson))) {
    if (added.value("id", -1) == id) token = added;
  }
  if (!token.contains("content")) return nullptr;

  Json former = config.value("eos_token", Json());
  if (former.is_null()) former = object_in(files, kSpecialTokensMap).value("eos_token", Json());
  if (former.is_object()) former = former.value("content", Json());
  if (former == token["content"]) return nullptr;
  set_in(files, kTokenizerConfig, "eos_token", token["content"]);
  if (files.contains(kSpecialTokensMap)) {
    set_in(files, kSpecialTokensMap, "eos_token", token["content"]);
  }
  return former;
}

// Of a model's config, or of the text model within that. Null if neither has it.
Json token_in(const Json& model, const char* key) {
  const Json own = model.value(key, Json());
  return own.is_null() ? model.value(Json::json_pointer(str("/text_config/", key)), Json()) : own;
}

void stop_generation_at(int32_t id, const Json& model, FolderContent& files) {
  Json generation = generation_config_of(model, files);
  Json& ends = generation["eos_token_id"];
  if (ends.is_null()) ends = token_in(model, "eos_token_id");
  if (!ends.is_array()) ends = ends.is_null() ? Json::array() : Json::array({ends});
  if (std::ranges::count(ends, Json(id)) == 0) ends.push_back(id);
  if (ends.size() == 1) ends = id;
  files[kGenerationConfig] = to_text(generation, 2) + "\n";
}

}  // namespace

bool has_own_template(const std::optional<std::string>& tokenizer) {
  return !own_templates(tokenizer).empty();
}

bool prints_date(const DataConfig& config, const std::optional<std::string>& tokenizer) {
  return std::ranges::any_of(templates_in_use(config, tokenizer),
                             [](const auto& named) { return asks_for_date(named.second); });
}

std::optional<std::string> chosen_chat_template(const DataConfig& config,
                                                const std::optional<std::string>& tokenizer) {
  const Templates given = templates_in_use(config, tokenizer);
  Templates dated = given;
  for (auto& [name, jinja] : dated) jinja = with_date(jinja, config.template_date);
  const bool is_tokenizers = !config.chat_template && !tokenizers_templates(tokenizer).empty();
  if ((is_tokenizers && dated == given) || !dated.contains(kDefault)) return std::nullopt;
  if (!dated.contains(kToolUse)) return dated[kDefault];

  for (auto& [name, jinja] : dated) {
    if (jinja.ends_with('\n')) jinja.pop_back();  // as Jinja does at the end of a template
  }
  return str("{% if tools is not none %}\n", dated[kToolUse], "{%+ else %}\n", dated[kDefault],
             "{%+ endif %}");
}

Json generation_config_of(const Json& model, const FolderContent& generation_files) {
  Json generation = object_in(generation_files, kGenerationConfig);
  if (generation_files.contains(kGenerationConfig)) return generation;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (const Json id = token_in(model, key); !id.is_null()) generation[key] = id;
  }
  return generation;
}

void save_chat_settings(const DataConfig& config, const EncodeStats& stats,
                        const std::optional<std::string>& tokenizer, const Json& model,
                        FolderContent& tokenizer_files, FolderContent& generation_files) {
  if (stats.chats == 0 && !config.chat_template) return;
  Json arguments = Json::parse(config.template_args);
  if (stats.turn_end) {
    stop_generation_at(*stats.turn_end, model, generation_files);
    // The template goes on printing the end token that it was trained with.
    Json former = replace_end_token(*stats.turn_end, tokenizer_files);
    if (!former.is_null()) arguments.emplace("eos_token", std::move(former));
  }
  Templates templates = templates_in_use(config, tokenizer);
  for (auto& [name, jinja] : templates) {
    jinja = with_arguments(with_date(jinja, config.template_date), arguments);
  }
  save_templates(templates, tokenizer_files);
}

}  // namespace sluice::data
