// The YAML files of configs/recipes, which the build puts into the program.
#pragma once

#include <map>
#include <string>

namespace sluice::cli {

// Each one's text, by its name.
const std::map<std::string, std::string>& recipes();

}  // namespace sluice::cli
