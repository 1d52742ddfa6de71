// The input is a config file and then its overrides, with a zero byte before each. A file that
// begins with # is YAML.
#include <sstream>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "src/config/config.h"
#include "src/config/config_file.h"
#include "tests/fuzz/target.h"

void sluice::parse(std::string_view input) {
  std::istringstream parts{std::string(input)};
  std::string file;
  std::getline(parts, file, '\0');
  if (file.starts_with('#')) file = to_text(config::parse_yaml_config(file, "the input"));
  std::vector<std::string> overrides;
  for (std::string part; std::getline(parts, part, '\0');) overrides.push_back(part);

  const std::string saved = to_text(config::Config::load(as_file(file), overrides).to_json());
  // An output's config.json must run as a config, and mean the same.
  must_succeed([&] {
    const std::string again = to_text(config::Config::load(as_file(saved), {}).to_json());
    check(again == saved, saved, " is read as ", again);
  });
}
