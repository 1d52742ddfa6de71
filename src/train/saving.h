// From the engine's shards to files, a few MiB at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "sluice/core/buffer.h"
#include "sluice/core/json.h"

namespace sluice {

class Algorithm;
class Worker;

// Publishes the output's checkpoint of `step`. A failure leaves the others as they were. `run` is
// as in CheckpointContent. Collective.
void save_checkpoint(Worker& worker, const Algorithm& method, int64_t step,
                     const std::function<Json()>& run);

// Writes a folder for transformers or PEFT, through the first rank. Collective.
void export_model(Worker& worker, DType dtype, const std::filesystem::path& folder);
// Removes what that has left beside `folder`, if it was killed.
void clear_export_leftovers(const std::filesystem::path& folder);

}  // namespace sluice
