#include "src/train/report/parts.h"

#include <nlohmann/json.hpp>

#include "sluice/core/text.h"
#include "src/train/report/style.h"

namespace sluice::train {

Json lookup(const Json& object, const std::string& pointer) {
  const Json::json_pointer path(pointer);
  return object.contains(path) ? object[path] : Json();
}

std::string plain(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_text(value);
}

std::string in_shares(const Json& choice) {
  if (!choice.is_object()) return plain(choice);
  std::vector<std::string> parts;
  for (const auto& [name, share] : choice.items()) {
    if (share.is_number())
      parts.push_back(str(format_fixed(100 * share.get<double>(), 0), "% ", name));
  }
  return join(parts, " + ");
}

Json dotted_settings(const Json& config) {
  Json settings = Json::object();
  for (const auto& [name, value] : config.items()) {
    if (!value.is_object()) {
      settings[name] = value;
      continue;
    }
    for (const auto& [key, member] : value.items()) settings[str(name, ".", key)] = member;
  }
  return settings;
}

std::string format_seconds(double seconds) {
  return seconds < 60 ? format_fixed(seconds, 1) + "s" : format_duration(seconds);
}

Html table_row(const char* cell, const std::vector<Html>& cells) {
  Html row;
  for (const Html& content : cells) row += tag(cell, content);
  return tag("tr", row);
}

Html document(const std::string& title, const Html& body) {
  // The policy forbids scripts and every fetch, should anything ever slip through unescaped.
  const Html head =
      Html::verbatim(R"(<meta charset="utf-8">)"
                     R"(<meta name="viewport" content="width=device-width, initial-scale=1">)"
                     R"(<meta http-equiv="Content-Security-Policy" )"
                     R"(content="default-src 'none'; style-src 'unsafe-inline'">)") +
      tag("title", title + " · Sluice") + tag("style", Html::verbatim(kReportStyle));
  return Html::verbatim("<!doctype html>\n") +
         Html::element("html", {{"lang", "en"}}, tag("head", head) + tag("body", body));
}

}  // namespace sluice::train
