#pragma once

#include "dist/stop_signals.h"
#include "sluice/library/fine_tune.h"
#include "src/objectives/judge.h"

namespace sluice::api {

// sluice::fine_tune(), for a program that lets a signal stop it. `signals` is as for Run::train().
bool fine_tune(World& world, const std::filesystem::path& config,
               const std::vector<std::string>& overrides, const objectives::Judge& reward,
               StopSignals* signals);

}  // namespace sluice::api
