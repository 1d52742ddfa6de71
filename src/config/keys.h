// The config's keys, for people. Both forms come from the fields' own declarations.
#pragma once

#include <string>

namespace sluice::config {

// Each key with its default, its valid values and its help. `topic` narrows them to one key or
// section, and is an InputError if it is neither.
std::string describe_keys(const std::string& topic = "");

// The content of docs/configuration.md.
std::string keys_as_markdown();

}  // namespace sluice::config
