#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sluice/train/reward_function.h"
#include "src/objectives/config.h"

namespace sluice::objectives {

// Runs the command once for each call, with the attempts as JSON Lines on its input. The config
// must outlive the result.
RewardFunction make_reward_command(const std::vector<std::string>& command,
                                   const ObjectiveConfig& config,
                                   const std::function<void()>& waiting);

// A reward often runs code that the model has written. So it gets no variable that looks like a
// token or a key, but for objective.reward_secrets.
std::vector<std::string> environment_without_secrets(const ObjectiveConfig& config);

}  // namespace sluice::objectives
