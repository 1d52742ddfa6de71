// What a DeepSpeed file still has to do with a run once its settings are in the config.
#pragma once

#include "src/config/config.h"
#include "src/plan/layout.h"
#include "src/plan/machine.h"

namespace sluice::config {

// Warns of the file's keys that have no effect, and with `table` says what became of every key.
void announce_deepspeed(const Config& config, bool table = true);

// The file was tuned for another trainer, and maybe for another machine. So where its tiers or its
// micro-batch cannot fit, they give way to auto, with a warning. The user's own settings never do.
Config relax_deepspeed(Config config, const plan::ModelLayout& model, const plan::Machine& machine);

// The most that this can come to.
Config without_deepspeeds_choices(Config config);

}  // namespace sluice::config
