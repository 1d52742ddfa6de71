#include "src/checkpoint/writer.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "src/checkpoint/checksum.h"
#include "src/checkpoint/finite.h"
#include "src/optim/state.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

std::string rank_file_name(int64_t rank) { return str("rank-", rank, ".safetensors"); }

// The units that each replica writes. Each goes to the one that has the least so far.
std::vector<std::vector<int>> units_by_replica(const plan::ModelLayout& model, int replicas) {
  std::vector<std::vector<int>> units(replicas);
  std::vector<int64_t> elements(replicas);
  for (const int unit : model.trained_units()) {
    const auto least = std::ranges::min_element(elements);
    *least += model.units[unit].elements;
    units[least - elements.begin()].push_back(unit);
  }
  return units;
}

// In the order of the file: the wider types first.
std::vector<SavedShard> saved_shards(const plan::ModelLayout& model, std::span<const int> units,
                                     int shard_count) {
  std::vector parts(optim::kStateParts.begin(), optim::kStateParts.end());
  if (model.shadow == plan::ShadowWeights::kMixed) parts.push_back(optim::StatePart::kShadow);
  std::vector<SavedShard> shards;
  for (const int index : units) {
    const plan::UnitLayout& unit = model.units[index];
    for (const optim::StatePart part : parts) {
      const DType dtype = optim::exact_type(part, *unit.format.state);
      shards.push_back(
          {index, part, {shard_name(unit.name, part), dtype, {unit.shard_elements(shard_count)}}});
    }
  }
  std::ranges::stable_partition(shards,
                                [](const SavedShard& it) { return it.spec.dtype == DType::kFp32; });
  return shards;
}

formats::SafetensorsHeader header_of(const std::vector<SavedShard>& shards) {
  std::vector<formats::TensorSpec> tensors(shards.size());
  std::ranges::transform(shards, tensors.begin(), &SavedShard::spec);
  return {tensors, {}};
}

Manifest::Parameter locate(const plan::NamedTensor& tensor, const plan::UnitLayout& unit,
                           plan::Mesh mesh, int replica) {
  Manifest::Parameter parameter{unit.name, tensor.shape};
  const int64_t shard = unit.shard_elements(mesh.shards);
  const int64_t end = tensor.offset + tensor.elements();
  for (int64_t at = tensor.offset; at < end; at += parameter.ranges.back().count) {
    parameter.ranges.push_back({mesh.rank_of(replica, narrow<int>(at / shard)), at % shard,
                                std::min(end - at, shard - (at % shard))});
  }
  return parameter;
}

}  // namespace

int64_t checkpoint_bytes(const plan::ModelLayout& model, int shards) {
  int64_t bytes = 0;
  for (const SavedShard& shard : saved_shards(model, model.trained_units(), shards))
    bytes += shard.spec.bytes();
  return bytes * shards;
}

RankFile::RankFile(const fs::path& folder, const plan::ModelLayout& model, plan::Mesh mesh,
                   int rank, int64_t staging_bytes)
    : model_(model),
      shard_(mesh.shard_of(rank)),
      shards_(saved_shards(model, units_by_replica(model, mesh.replicas)[mesh.replica_of(rank)],
                           mesh.shards)),
      header_(header_of(shards_)),
      file_(folder / rank_file_name(rank), header_.file_bytes,
            std::max(staging_bytes, 2 * std::ssize(header_.bytes))) {
  file_.put(0, {header_.bytes.data(), std::ssize(header_.bytes)});
}

void RankFile::put(size_t shard, int64_t first, Buffer exact) {
  const auto& [unit, part, spec] = shards_[shard];
  const DType used_as =
      part == optim::StatePart::kMaster ? model_.units[unit].format.weights : DType::kFp32;
  if (const std::optional<int64_t> at = first_non_finite(exact, used_as)) {
    return fail(std::make_exception_ptr(
        Error("the run has diverged: the ", name_of(part), " of ",
              model_.units[unit].name_at((shard_ * spec.shape[0]) + first + *at),
              " is not finite in ", name_of(used_as), ". Try a lower optimizer.lr")));
  }
  const int64_t offset = header_.tensors.at(spec.name).offset + (first * size_of(spec.dtype));
  if (spec.dtype == DType::kFp32) return file_.put(offset, exact);
  std::vector<uint16_t> halves(exact.elements);
  const Buffer narrowed{halves.data(), exact.elements, spec.dtype};
  convert(narrowed, exact);
  file_.put(offset, narrowed);
}

void seal_checkpoint(const fs::path& folder, const plan::ModelLayout& model, plan::Mesh mesh,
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
  int replica = 0;
  for (const std::vector<int>& units : units_by_replica(model, mesh.replicas)) {
    for (const int index : units) {
      for (const plan::NamedTensor& tensor : model.units[index].tensors())
        manifest.parameters[tensor.name] = locate(tensor, model.units[index], mesh, replica);
    }
    ++replica;
  }
  replace_file(folder / Manifest::kFileName, manifest.to_text());
}

}  // namespace sluice::checkpoint
