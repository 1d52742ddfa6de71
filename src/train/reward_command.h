#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sluice/train/reward_function.h"

namespace sluice {

// Runs `command`, with no shell, once for each call: a line of JSON for each attempt in, and a line
// for each reward out. An InputError at once, if there is no such program.
RewardFunction make_reward_command(const std::vector<std::string>& command, double timeout_seconds,
                                   const std::function<void()>& waiting);

}  // namespace sluice
