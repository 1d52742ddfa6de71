#include "src/train/report/scalars.h"

#include <nlohmann/json.hpp>

namespace sluice {

Scalars scalars_of(const Json& event) {
  Scalars scalars;
  const auto take = [&](const std::string& group, const std::string& name, const Json& value) {
    if (value.is_number()) scalars.emplace_back(group + "/" + name, value.get<double>());
    if (value.is_boolean()) scalars.emplace_back(group + "/" + name, value.get<bool>() ? 1 : 0);
  };
  const std::string kind = event.at("event");
  for (const auto& [name, value] : event.items()) {
    if (name != "step") take(kind == "step" ? "train" : kind, name, value);
    if (!value.is_object()) continue;
    for (const auto& [part, number] : value.items()) take(name, part, number);
  }
  return scalars;
}

}  // namespace sluice
