// Writing a checkpoint: every rank writes its file, and then one rank seals the folder.
// Frozen units are left out.
#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "src/checkpoint/manifest.h"
#include "src/plan/layout.h"

namespace sluice::checkpoint {

// Fills an fp32 buffer from element `first` of this rank's shard on.
using ShardSource = std::function<void(int unit, optim::StatePart part, int64_t first, Buffer to)>;

// Streams this rank's shards to its file, a few MiB at a time, and syncs it. Returns its checksum.
// A number that is not finite is an Error.
uint64_t write_rank_file(const std::filesystem::path& folder, const plan::ModelLayout& model,
                         int rank, int ranks, const ShardSource& source);

// Adds the manifest, which lists the ranks' files and whatever else the folder holds.
void seal_checkpoint(const std::filesystem::path& folder, const plan::ModelLayout& model,
                     std::span<const uint64_t> rank_checksums, int64_t step, const Json& run);

// What a checkpoint's shards take on disk.
int64_t checkpoint_bytes(const plan::ModelLayout& model, int ranks);

}  // namespace sluice::checkpoint
