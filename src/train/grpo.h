#pragma once

#include <memory>

#include "src/train/method.h"

namespace sluice {

// Group relative policy optimization. The loss is the mean over all tokens of a rollout's
// completions. docs/objectives.md has the formulas. `reward` may be null.
std::unique_ptr<Algorithm> make_grpo(Worker& worker, const RewardFunction& reward);

}  // namespace sluice
