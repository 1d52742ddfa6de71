#pragma once

#include <memory>

#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// The losses of pairs: DPO, IPO, ORPO and SimPO. A row is a pair, with the chosen segment first,
// and the loss is the mean over a batch's pairs.
std::unique_ptr<Algorithm> make_dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config);

}  // namespace sluice::objectives
