#pragma once

#include <memory>

#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// Kahneman-Tversky optimization. A row is a chat with a verdict on its answer, and the loss is the
// mean over a batch's rows.
std::unique_ptr<Algorithm> make_kto(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config);

}  // namespace sluice::objectives
