#pragma once

#include <memory>

#include "src/data/prompts.h"
#include "src/objectives/algorithm.h"

namespace sluice::objectives {

// Group relative policy optimization. The loss is the mean over all tokens of a rollout's
// completions. docs/objectives.md has the formulas. `prompting` is for chats. `reward`, if given,
// stands in for objective.reward.
std::unique_ptr<Algorithm> make_grpo(runtime::ModelRunner& runner,
                                     const runtime::TrainingData& data,
                                     const ObjectiveConfig& config,
                                     const data::Prompting& prompting,
                                     const RewardFunction& reward);

}  // namespace sluice::objectives
