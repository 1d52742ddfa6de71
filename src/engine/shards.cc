#include "src/engine/shards.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <mutex>
#include <vector>

#include "sluice/core/buffer.h"

namespace sluice::engine {
namespace {

// Of a StoredArray's values and its companion.
std::array<plan::Space, 2> spaces_of(optim::StatePart part) {
  switch (part) {
    case optim::StatePart::kMaster:
      return {plan::Space::kWeights, plan::Space::kRemainders};
    case optim::StatePart::kFirstMoment:
      return {plan::Space::kFirstMoments, plan::Space::kFirstScales};
    case optim::StatePart::kSecondMoment:
      return {plan::Space::kSecondMoments, plan::Space::kSecondScales};
    default:
      return {plan::Space::kShadow, plan::Space::kShadowRemainders};
  }
}

}  // namespace

Extent Shards::shard(plan::Space space, int unit) const {
  return storage_[plan::shard_place(model_, plan_, space, unit)];
}

StoredArray Shards::stored(optim::StatePart part, int unit) const {
  const auto [values, companion] = spaces_of(part);
  return {shard(values, unit), shard(companion, unit), part};
}

void Shards::load(optim::StatePart part, const Source& source, Units units) {
  executor_.synchronize();
  std::vector<Event> loaded;
  for (int unit = 0; unit < std::ssize(model_.units); ++unit) {
    const bool wanted = part == optim::StatePart::kMaster && units == Units::kAll;
    if (model_.units[unit].frozen() && !wanted) continue;
    const StoredArray array = stored(part, unit);
    const int64_t start = own_shard() * array.values.elements();
    const auto fill = [&source, unit, start](int64_t first, Buffer piece) {
      source(unit, start + first, piece);
    };
    loaded.push_back(executor_.transfer_lanes().submit(write_job(array, fill)));
  }
  Event::all_of(loaded).wait();
}

void Shards::read(int unit, optim::StatePart part, int64_t first, Buffer to) {
  executor_.synchronize();
  const auto copy_out = [to](int64_t at, Buffer piece) {
    convert(to.slice(at, piece.elements), piece);
  };
  executor_.transfer_lanes()
      .submit(read_job(stored(part, unit).slice(first, to.elements), copy_out))
      .wait();
}

void Shards::snapshot(int unit, optim::StatePart part, const PieceVisitor& use,
                      const std::function<void(const std::exception_ptr&)>& on_failure) {
  plan::Operation operation{
      .action = plan::Action::kSnapshot, .queue = plan::Queue::kTransferLanes, .unit = unit};
  for (const plan::Space space : spaces_of(part))
    operation.reads.push_back(plan::shard_place(model_, plan_, space, unit));
  const auto make_job = [&] {
    Job job = read_job(stored(part, unit), use);
    job.on_failure = on_failure;
    return job;
  };
  executor_.run({operation}, {.snapshot = make_job});
}

void Shards::edit(int unit, const Source& change) {
  executor_.synchronize();
  const StoredArray master = stored(optim::StatePart::kMaster, unit);
  const int64_t start = own_shard() * master.values.elements();
  const auto in_unit = [&](int64_t first, Buffer piece) { change(unit, start + first, piece); };
  executor_.transfer_lanes().submit(edit_job(master, in_unit)).wait();
}

// Each replica reads another stretch of its shards.
void Shards::gather_master(int unit, const std::function<void(std::span<const Piece>)>& visit) {
  constexpr int64_t kElementsAtOnce = 2 * kMiB;
  const plan::Mesh& mesh = plan_.mesh;
  const int64_t shard = model_.units.at(unit).shard_elements(mesh.shards);
  const int64_t most = round_up(ceil_div(kElementsAtOnce, world_.size()), kPageBytes);
  std::vector<float> memory;
  for (int64_t first = 0; first < shard; first += most * mesh.replicas) {
    const int64_t each = std::min(most, shard - first);
    memory.resize(each * world_.size());
    const Buffer all{memory.data(), std::ssize(memory), DType::kFp32};
    std::vector<Piece> pieces;
    for (int rank = 0; rank < world_.size(); ++rank) {
      const int64_t start = first + (mesh.replica_of(rank) * most);
      if (start >= shard) break;
      const Buffer values = all.slice(rank * each, std::min(each, shard - start));
      if (rank == world_.rank()) read(unit, optim::StatePart::kMaster, start, values);
      pieces.push_back({(mesh.shard_of(rank) * shard) + start, values});
    }
    world_.all_gather(all, all.slice(world_.rank() * each, each));
    visit(pieces);
  }
}

void Shards::for_trained_units(const std::function<Event(int unit)>& submit) {
  executor_.synchronize();
  std::vector<Event> done;
  for (const int unit : model_.trained_units()) done.push_back(submit(unit));
  Event::all_of(done).wait();
}

void Shards::reset_shadow() {
  if (model_.shadow == plan::ShadowWeights::kMixed) return mix_shadow(1);
  for_trained_units([&](int unit) {
    return executor_.transfer_lanes().copy(shard(plan::Space::kShadow, unit),
                                           shard(plan::Space::kWeights, unit));
  });
}

void Shards::mix_shadow(double alpha) {
  check(model_.shadow == plan::ShadowWeights::kMixed, "these shadow weights cannot be mixed");
  for_trained_units([&](int unit) {
    return executor_.transfer_lanes().submit(mix_job(stored(optim::StatePart::kShadow, unit),
                                                     stored(optim::StatePart::kMaster, unit),
                                                     static_cast<float>(alpha)));
  });
}

std::optional<int64_t> Shards::find_non_finite(int unit) {
  if (!plan_.stores_gradients()) return std::nullopt;
  executor_.synchronize();
  const Extent gradient = shard(plan::Space::kGradients, unit);
  const int64_t start = own_shard() * gradient.elements();
  std::mutex mutex;
  double negated = -std::numeric_limits<double>::infinity();  // so that the first is the greatest
  const auto search = [&](int64_t first, Buffer piece) {
    const std::span values(piece.as<float>(), piece.elements);
    const auto bad = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
    if (bad == values.end()) return;
    const std::lock_guard lock(mutex);
    negated = std::max(negated, -static_cast<double>(start + first + (bad - values.begin())));
  };
  executor_.transfer_lanes().submit(read_job({gradient}, search)).wait();
  world_.all_reduce({&negated, 1}, Reduction::kMax);
  return std::isfinite(negated) ? std::optional(static_cast<int64_t>(-negated)) : std::nullopt;
}

}  // namespace sluice::engine
