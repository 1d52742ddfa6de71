#pragma once

#include <functional>

#include "sluice/train/reward_function.h"
#include "src/objectives/config.h"

namespace sluice::objectives {

// Runs objective.reward's command once for each call, with the attempts as JSON Lines on its input.
// It gets no variable that looks like a token or a key, but for objective.reward_secrets.
RewardFunction make_reward_command(const ObjectiveConfig& config,
                                   const std::function<void()>& waiting);

}  // namespace sluice::objectives
