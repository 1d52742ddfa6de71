#pragma once

#include <memory>
#include <string>
#include <vector>

#include "src/model/architecture.h"
#include "src/model/block.h"
#include "src/model/head.h"

namespace sluice {

// A language model. Building one touches no device and allocates no tensor.
struct Model : Network {
  Model(const Architecture& architecture, const ModelOptions& options);

  std::unique_ptr<Head> head;
  std::vector<std::string> lora_targets;  // spelled out
};

}  // namespace sluice
