// Writing a checkpoint: every rank writes its file, and then one rank seals the folder.
// Frozen units are left out, and the replicas divide the other units among them.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "src/checkpoint/manifest.h"
#include "src/checkpoint/write_behind.h"
#include "src/formats/safetensors.h"
#include "src/plan/layout.h"
#include "src/plan/mesh.h"

namespace sluice::checkpoint {

// One part of the state of a unit, as a rank holds it.
struct SavedShard {
  int unit;
  optim::StatePart part;
  formats::TensorSpec spec;
};

// This rank's file. It is filled and written as a WriteBehindFile is.
class RankFile {
 public:
  // The model must outlive it.
  RankFile(const std::filesystem::path& folder, const plan::ModelLayout& model, plan::Mesh mesh,
           int rank, int64_t staging_bytes);

  const std::vector<SavedShard>& shards() const { return shards_; }  // in the order of the file
  // Takes fp32 values of one of those, from element `first` on. It throws nothing: a failure, such
  // as a number that is not finite, is left for write() to throw.
  void put(size_t shard, int64_t first, Buffer exact);
  void fail(const std::exception_ptr& failure) { file_.fail(failure); }
  uint64_t write(const WriteBehindFile::Wrote& wrote) { return file_.write(wrote); }

 private:
  const plan::ModelLayout& model_;
  int shard_;
  std::vector<SavedShard> shards_;
  formats::SafetensorsHeader header_;
  WriteBehindFile file_;
};

// Adds the manifest, which lists the ranks' files and whatever else the folder holds.
void seal_checkpoint(const std::filesystem::path& folder, const plan::ModelLayout& model,
                     plan::Mesh mesh, std::span<const uint64_t> rank_checksums, int64_t step,
                     const Json& run);

// What a checkpoint's shards take on disk.
int64_t checkpoint_bytes(const plan::ModelLayout& model, int shards);

}  // namespace sluice::checkpoint
