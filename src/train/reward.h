// No LibTorch.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "sluice/train/objective_config.h"
#include "sluice/train/reward_function.h"

namespace sluice {

// The last number in `text`, spelled so that equal numbers are equal strings: "1,200.50" and
// "$1200.5" are both "1200.5", and "\frac{3}{5}" is "3/5".
std::optional<std::string> final_number(std::string_view text);

// objective.reward. `waiting` is called again and again while a command is within its time.
RewardFunction make_reward(const ObjectiveConfig& config, const std::function<void()>& waiting);

// Why objective.reward could never be earned on a record with this answer, if so.
std::optional<std::string> answer_problem(const RewardConfig& reward, const std::string& answer);

}  // namespace sluice
