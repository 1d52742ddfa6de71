#pragma once

#include <string>

#include "src/plan/memory.h"

namespace sluice {

// Rows of bytes by tier, for people.
std::string memory_table(const ModelLayout& model, const Plan& plan, const TierBytes& budgets);

}  // namespace sluice
