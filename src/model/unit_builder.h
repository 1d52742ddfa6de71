#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "src/checkpoint/lora_config.h"
#include "src/model/architecture.h"
#include "src/plan/layout.h"

namespace sluice {

// Where a part of a block puts its parameters.
struct UnitBuilder {
  ModelLayout& layout;
  const Architecture& architecture;
  const LoraConfig& lora;
  int unit;
  std::string prefix;               // of the tensors' names
  std::optional<int> adapter_unit;  // of a layer, under LoRA
  UnitFormat trained;
};

// One of the model's linear maps, named within its layer.
struct Projection {
  std::string name;
  int64_t width;
};

}  // namespace sluice
