#include "src/checkpoint/writer.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/finite.h"
#include "src/formats/safetensors.h"
#include "src/optim/state.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kElementsAtOnce = 2 * kMiB;

std::string rank_file_name(int64_t rank) { return str("rank-", rank, ".safetensors"); }

struct SavedShard {
  int unit;
  optim::StatePart part;
  formats::TensorSpec spec;
};

// In the order of the file: the wider types first.
std::vector<SavedShard> saved_shards(const plan::ModelLayout& model, int ranks) {
  std::vector parts(optim::kStateParts.begin(), optim::kStateParts.end());
  if (model.shadow == plan::ShadowWeights::kMixed) parts.push_back(optim::StatePart::kShadow);
  std::vector<SavedShard> shards;
  for (const int index : model.trained_units()) {
    const plan::UnitLayout& unit = model.units[index];
    for (const optim::StatePart part : parts) {
      const DType dtype = optim::exact_type(part, *unit.format.state);
      shards.push_back(
          {index, part, {shard_name(unit.name, part), dtype, {unit.shard_elements(ranks)}}});
    }
  }
  std::ranges::stable_partition(shards,
                                [](const SavedShard& it) { return it.spec.dtype == DType::kFp32; });
  return shards;
}

Manifest::Parameter locate(const plan::NamedTensor& tensor, const plan::UnitLayout& unit,
                           int ranks) {
  Manifest::Parameter parameter{unit.name, tensor.shape};
  const int64_t shard = unit.shard_elements(ranks);
  const int64_t end = tensor.offset + tensor.elements();
  for (int64_t at = tensor.offset; at < end; at += parameter.ranges.back().count) {
    parameter.ranges.push_back({at / shard, at % shard, std::min(end - at, shard - (at % shard))});
  }
  return parameter;
}

}  // namespace

int64_t checkpoint_bytes(const plan::ModelLayout& model, int ranks) {
  int64_t bytes = 0;
  for (const SavedShard& shard : saved_shards(model, ranks)) bytes += shard.spec.bytes();
  return bytes * ranks;
}

uint64_t write_rank_file(const fs::path& folder, const plan::ModelLayout& model, int rank,
                         int ranks, const ShardSource& source) {
  const std::vector<SavedShard> shards = saved_shards(model, ranks);
  std::vector<formats::TensorSpec> tensors(shards.size());
  std::ranges::transform(shards, tensors.begin(), &SavedShard::spec);
  const fs::path path = folder / rank_file_name(rank);
  const formats::SafetensorsWriter writer(path, tensors, {});

  // Tensors of one type lie in the order given, so the checksum can follow the writing.
  Checksum checksum;
  const File file(path, File::Mode::kRead);
  checksum.add(file, file.size() - (checkpoint_bytes(model, ranks) / ranks));
  std::vector<float> wide;
  std::vector<uint16_t> halves;
  for (size_t i = 0; i < shards.size(); ++i) {
    const auto& [unit, part, spec] = shards[i];
    for (int64_t first = 0; first < spec.shape[0]; first += kElementsAtOnce) {
      wide.resize(std::min(kElementsAtOnce, spec.shape[0] - first));
      const Buffer exact{wide.data(), std::ssize(wide), DType::kFp32};
      source(unit, part, first, exact);
      const DType used_as =
          part == optim::StatePart::kMaster ? model.units[unit].format.weights : DType::kFp32;
      if (const std::optional<int64_t> at = first_non_finite(exact, used_as)) {
        throw Error("the run has diverged: the ", name_of(part), " of ",
                    model.units[unit].name_at((rank * spec.shape[0]) + first + *at),
                    " is not finite in ", name_of(used_as), ". Try a lower optimizer.lr");
      }
      Buffer piece = exact;
      if (spec.dtype != DType::kFp32) {
        halves.resize(wide.size());
        piece = {halves.data(), exact.elements, spec.dtype};
        convert(piece, exact);
      }
      writer.write(spec.name, first, piece);
      checksum.add(piece);
    }
    // Unit by unit, so that no one wait is long and dirty pages do not pile up.
    if (i + 1 == shards.size() || shards[i + 1].unit != unit) writer.sync();
  }
  return checksum.value();
}

void seal_checkpoint(const fs::path& folder, const plan::ModelLayout& model,
                     std::span<const uint64_t> rank_checksums, int64_t step, const Json& run) {
  Manifest manifest{step, run};
  std::set<fs::path> others;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) others.insert(entry.path().lexically_relative(folder));
  }
  for (const uint64_t checksum : rank_checksums) {
    const std::string name = rank_file_name(std::ssize(manifest.files));
    others.erase(name);
    manifest.files.push_back(
        {name, File(folder / name, File::Mode::kRead).size(), Checksum::to_hex(checksum)});
  }
  for (const fs::path& name : others) {
    const File file(folder / name, File::Mode::kRead);
    Checksum checksum;
    checksum.add(file, file.size());
    manifest.files.push_back({name, file.size(), Checksum::to_hex(checksum.value())});
  }
  for (const int index : model.trained_units()) {
    const plan::UnitLayout& unit = model.units[index];
    for (const plan::NamedTensor& tensor : unit.tensors()) {
      manifest.parameters[tensor.name] = locate(tensor, unit, narrow<int>(rank_checksums.size()));
    }
  }
  replace_file(folder / Manifest::kFileName, manifest.to_text());
}

}  // namespace sluice::checkpoint
