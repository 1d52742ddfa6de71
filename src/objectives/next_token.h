#pragma once

#include <memory>

#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// Cross-entropy of the next token, averaged over the trained tokens of the whole global batch, so
// that a token weighs the same whichever micro-batch and rank it falls in.
std::unique_ptr<Algorithm> make_next_token(runtime::ModelRunner& runner,
                                           const runtime::TrainingData& data);

// That loss on any rows, summed over the ranks and not divided. Collective.
double summed_next_token_loss(runtime::ModelRunner& runner, const runtime::RankBatch& batch);

}  // namespace sluice::objectives
