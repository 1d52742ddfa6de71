#include "src/engine/state_out.h"

#include <algorithm>
#include <vector>

#include "src/checkpoint/writer.h"

namespace sluice {

void write_checkpoint(Engine& engine, const CheckpointDirectory& directory,
                      const CheckpointContent& content, const Progress& progress) {
  World& world = engine.world();
  const ModelLayout& model = engine.layout();
  const std::filesystem::path folder = directory.partial(content.step);
  const auto source = [&](int unit, StatePart part, int64_t first, Buffer to) {
    if (progress) progress();
    engine.shards().read(unit, part, first, to);
  };
  try {
    world.together([&] {
      if (world.rank() > 0) return;
      directory.start(content.step);
      if (content.add_files) content.add_files(folder);
    });
    uint64_t checksum = 0;
    world.together(
        [&] { checksum = write_rank_file(folder, model, world.rank(), world.size(), source); });
    const std::vector<uint64_t> checksums = world.all_gather(checksum);
    world.together([&] {
      if (world.rank() > 0) return;
      seal_checkpoint(folder, model, checksums, content.step, content.run());
      directory.publish(content.step);
    });
  } catch (const Error&) {
    // The cause may be a full disk, where the failure's own record needs the room.
    std::error_code ignored;
    if (world.rank() == 0) std::filesystem::remove_all(folder, ignored);
    throw;
  }
}

void gather_master(Engine& engine, int unit,
                   const std::function<void(std::span<const UnitPiece>)>& visit) {
  constexpr int64_t kElementsAtOnce = 2 * kMiB;
  World& world = engine.world();
  const int64_t shard = engine.layout().units.at(unit).shard_elements(world.size());
  const int64_t most = round_up(ceil_div(kElementsAtOnce, world.size()), kPageBytes);
  std::vector<float> memory;
  std::vector<UnitPiece> pieces(world.size());
  for (int64_t first = 0; first < shard; first += most) {
    const int64_t count = std::min(most, shard - first);
    memory.resize(count * world.size());
    const Buffer all{memory.data(), std::ssize(memory), DType::kFp32};
    for (int rank = 0; rank < world.size(); ++rank) {
      pieces[rank] = {(rank * shard) + first, all.slice(rank * count, count)};
    }
    engine.shards().read(unit, StatePart::kMaster, first, pieces[world.rank()].values);
    world.all_gather(all, pieces[world.rank()].values);
    visit(pieces);
  }
}

}  // namespace sluice
