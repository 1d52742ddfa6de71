// No LibTorch.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "sluice/train/reward_function.h"
#include "src/objectives/config.h"

namespace sluice::objectives {

// objective.reward. `waiting` is called again and again while it is at work, and within its time.
RewardFunction make_reward(const ObjectiveConfig& config, const std::function<void()>& waiting);

// Why objective.reward could never be earned on a record with this answer, if so.
std::optional<std::string> answer_problem(const RewardConfig& reward, const std::string& answer);

}  // namespace sluice::objectives
