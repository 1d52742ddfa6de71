// A config file, in YAML or JSON, as the object that Fields reads. Bad input is an InputError.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "sluice/core/json.h"

namespace sluice::config {

// YAML if the name ends in .yaml or .yml, in any case, and else JSON.
Json read_config_file(const std::filesystem::path& path);

// A scalar in quotes is a string. A bare one is a number, a boolean or null if it looks like one,
// unless its key takes only text: `output: 2024` names a folder. `source` is for messages.
Json parse_yaml_config(std::string_view text, const std::string& source);

}  // namespace sluice::config
