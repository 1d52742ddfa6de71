// Whether the output's disk can take what a run will write.
#pragma once

#include <cstdint>

#include "src/train/setup.h"

namespace sluice::train {

// Whether the checkpoint that has done best on data.eval stays beside the newest ones.
bool keeps_best(const config::Config& config);

int64_t export_bytes(const config::Config& config, const runtime::ModelSource& source,
                     const plan::ModelLayout& model);

// An InputError if it cannot, beside any swap files.
void require_disk_space(const Setup& setup, int64_t steps_done);

// Whether a save that this check has not counted on would leave room for the rest. `config` has
// the output's present path.
bool has_room_for_another_checkpoint(const config::Config& config,
                                     const runtime::LoadedModel& model, int shards);

}  // namespace sluice::train
