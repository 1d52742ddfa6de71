#pragma once

#include <string>
#include <utility>
#include <vector>

#include "sluice/core/json.h"

namespace sluice {

using Scalars = std::vector<std::pair<std::string, double>>;

// The numbers in a line of metrics.jsonl, by name: train/loss, eval/loss, wait_seconds/disk.
Scalars scalars_of(const Json& event);

}  // namespace sluice
