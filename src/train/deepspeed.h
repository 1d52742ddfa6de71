// What a DeepSpeed file still has to do with a run once its settings are in the config.
#pragma once

#include "src/plan/layout.h"
#include "src/plan/machine.h"
#include "src/train/config.h"

namespace sluice {

// Warns of the file's keys that have no effect, and with `table` says what became of every key.
void announce_deepspeed(const Config& config, bool table = true);

// The file was tuned for another trainer, and maybe for another machine. So where its tiers or its
// micro-batch cannot fit, they give way to auto, with a warning. The user's own settings never do.
void relax_deepspeed(Config& config, const ModelLayout& model, const Machine& machine);

}  // namespace sluice
