// `sluice train` inside a program, so that the program can give GRPO its rewards.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "sluice/core/error.h"
#include "sluice/dist/world.h"
#include "sluice/train/reward_function.h"

namespace sluice {

// Does what `sluice train CONFIG key=value ...` does, and throws where that would fail. Returns
// false if it has saved and stopped at the time limit: call it again to go on. Collective.
//
// `reward`, if given, stands in for objective.reward. What it throws is thrown on every rank, as an
// Error. No signal is caught. As in the command, LibTorch's thread count is set, and a job that
// hangs for train.timeout is ended.
bool fine_tune(World& world, const std::filesystem::path& config,
               const std::vector<std::string>& overrides = {}, const RewardFunction& reward = {});

}  // namespace sluice
