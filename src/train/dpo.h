#pragma once

#include <memory>

#include "src/train/method.h"

namespace sluice {

// Direct preference optimization. A row is a pair, with the chosen segment first, and the loss is
// the mean over a batch's pairs. docs/objectives.md has the formulas.
std::unique_ptr<Algorithm> make_dpo(Worker& worker);

}  // namespace sluice
