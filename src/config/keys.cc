#include "src/config/keys.h"

#include <vector>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "src/config/config.h"

namespace sluice::config {
namespace {

constexpr const char* kPreface = R"(# Configuration

<!-- Generated from the fields' declarations: sluice keys --markdown > docs/configuration.md -->

A config is a YAML or JSON file with a section for each heading below, so `optimizer.lr` is
`optimizer: {lr: 3e-4}`. A file is YAML if its name ends in `.yaml` or `.yml`. JSON may have comments
and trailing commas. An unknown or repeated key is an error. Relative paths start at the working
folder.

An override on the command line is a dotted key and a JSON value or a bare string:
`optimizer.lr=3e-4 memory.optimizer=host`. Overrides beat the config, which beats a
[DeepSpeed file](deepspeed.md), which beats the defaults.

`sluice keys [KEY or SECTION]` prints the same on the terminal.
)";

// Empty for a key at the top level.
std::string section_of(const std::string& key) {
  const size_t dot = key.find('.');
  return dot == std::string::npos ? "" : key.substr(0, dot);
}

// Text that Markdown shows as it is in a table's cell.
std::string as_cell(const std::string& text) {
  std::string cell;
  for (const char letter : text) {
    if (letter == '|' || letter == '<' || letter == '~') cell += '\\';
    cell += letter;
  }
  return cell;
}

}  // namespace

std::string describe_keys(const std::string& topic) {
  Config defaults;
  const Fields fields = defaults.fields();
  std::string text;
  std::vector<std::string> topics;
  for (const Fields::Field& field : fields.all()) {
    topics.insert(topics.end(), {field.key, section_of(field.key)});
    const bool wanted = topic.empty() || topic == section_of(field.key) || field.key == topic ||
                        field.key.ends_with("." + topic);
    if (!wanted) continue;
    text += str("  ", field.key, " = ", to_text(field.write()), "  (", field.expected, ")\n      ",
                field.help, "\n");
  }
  if (!text.empty()) return text;
  const std::optional<std::string> guess = nearest(topic.substr(0, 200), topics);
  throw InputError("there is no key or section \"", topic, "\". ",
                   guess ? str("Did you mean ", *guess, "?") : "`sluice keys` lists them all");
}

std::string keys_as_markdown() {
  Config defaults;
  const Fields fields = defaults.fields();
  Json rows = Json::object();  // by section, in the order of their first keys
  for (const Fields::Field& field : fields.all()) {
    rows[section_of(field.key)].push_back(str("| `", field.key, "` | `", to_text(field.write()),
                                              "` | ", as_cell(field.expected), " | ",
                                              as_cell(field.help), " |\n"));
  }
  std::string text = kPreface;
  for (const auto& [section, lines] : rows.items()) {
    text += str("\n## ", section.empty() ? "The top level" : "`" + section + "`",
                "\n\n| Key | Default | Values | Meaning |\n|---|---|---|---|\n",
                join(lines.get<std::vector<std::string>>(), ""));
  }
  return text;
}

}  // namespace sluice::config
