#pragma once

#include <memory>

#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// Direct preference optimization. A row is a pair, with the chosen segment first, and the loss is
// the mean over a batch's pairs. docs/objectives.md has the formulas.
std::unique_ptr<Algorithm> make_dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config);

}  // namespace sluice::objectives
