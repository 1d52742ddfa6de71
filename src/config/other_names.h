// What axolotl, LLaMA-Factory, TRL, PEFT and transformers call Sluice's keys.
#pragma once

#include <optional>
#include <string>

namespace sluice::config {

// If the unknown `key` is one of their names, at the top or within a section, the sentence that
// follows "unknown key X in FILE. ".
std::optional<std::string> hint_for(const std::string& key);

}  // namespace sluice::config
