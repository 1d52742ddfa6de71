// From the engine's shards to files and to whole tensors, a few MiB at a time. Both are collective.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/directory.h"
#include "src/engine/engine.h"

namespace sluice {

struct CheckpointContent {
  int64_t step = 0;
  std::function<Json()> run;  // as in Manifest; asked for once the shards are on the disk
  // Runs on the first rank, and may put more files in the folder.
  std::function<void(const std::filesystem::path& folder)> add_files;
};

// Publishes a checkpoint of the trained units. A failure leaves the directory's others as they
// were.
void write_checkpoint(Engine& engine, const CheckpointDirectory& directory,
                      const CheckpointContent& content, const Progress& progress = {});

struct UnitPiece {
  int64_t first = 0;  // element of the unit
  Buffer values;      // fp32
};

// Shows every rank all of the unit's master, a piece of each rank's shard at a time.
void gather_master(Engine& engine, int unit,
                   const std::function<void(std::span<const UnitPiece>)>& visit);

}  // namespace sluice
