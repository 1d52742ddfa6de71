#include "src/engine/shards.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <vector>

#include "sluice/core/buffer.h"

namespace sluice {

Extent Shards::shard(Space space, int unit) const {
  return storage_[shard_place(model_, plan_, space, unit)];
}

StoredArray Shards::stored(StatePart part, int unit) const {
  const auto array = [&](Space values, Space companion) {
    return StoredArray{shard(values, unit), shard(companion, unit), part};
  };
  switch (part) {
    case StatePart::kMaster:
      return array(Space::kWeights, Space::kRemainders);
    case StatePart::kFirstMoment:
      return array(Space::kFirstMoments, Space::kFirstScales);
    case StatePart::kSecondMoment:
      return array(Space::kSecondMoments, Space::kSecondScales);
    default:
      return array(Space::kShadow, Space::kShadowRemainders);
  }
}

void Shards::load(StatePart part, const Source& source, Units units) {
  executor_.synchronize();
  std::vector<Event> loaded;
  for (int unit = 0; unit < std::ssize(model_.units); ++unit) {
    const bool wanted = part == StatePart::kMaster && units == Units::kAll;
    if (model_.units[unit].frozen() && !wanted) continue;
    const StoredArray array = stored(part, unit);
    const int64_t start = world_.rank() * array.values.elements();
    const auto fill = [&source, unit, start](int64_t first, Buffer piece) {
      source(unit, start + first, piece);
    };
    loaded.push_back(executor_.transfer_lanes().submit(write_job(array, fill)));
  }
  Event::all_of(loaded).wait();
}

void Shards::read(int unit, StatePart part, int64_t first, Buffer to) {
  executor_.synchronize();
  const auto copy_out = [to](int64_t at, Buffer piece) {
    convert(to.slice(at, piece.elements), piece);
  };
  executor_.transfer_lanes()
      .submit(read_job(stored(part, unit).slice(first, to.elements), copy_out))
      .wait();
}

void Shards::edit(int unit, const Source& change) {
  executor_.synchronize();
  const StoredArray master = stored(StatePart::kMaster, unit);
  const int64_t start = world_.rank() * master.values.elements();
  const auto in_unit = [&](int64_t first, Buffer piece) { change(unit, start + first, piece); };
  executor_.transfer_lanes().submit(edit_job(master, in_unit)).wait();
}

void Shards::for_trained_units(const std::function<Event(int unit)>& submit) {
  executor_.synchronize();
  std::vector<Event> done;
  for (const int unit : model_.trained_units()) done.push_back(submit(unit));
  Event::all_of(done).wait();
}

void Shards::reset_reference() {
  if (model_.shadow == ShadowWeights::kMixed) return mix_reference(1);
  for_trained_units([&](int unit) {
    return executor_.transfer_lanes().copy(shard(Space::kShadow, unit),
                                           shard(Space::kWeights, unit));
  });
}

void Shards::mix_reference(double alpha) {
  check(model_.shadow == ShadowWeights::kMixed, "this reference cannot be mixed");
  for_trained_units([&](int unit) {
    return executor_.transfer_lanes().submit(mix_job(stored(StatePart::kShadow, unit),
                                                     stored(StatePart::kMaster, unit),
                                                     static_cast<float>(alpha)));
  });
}

std::optional<int64_t> Shards::find_non_finite(int unit) {
  if (!plan_.stores_gradients()) return std::nullopt;
  executor_.synchronize();
  const Extent gradient = shard(Space::kGradients, unit);
  const int64_t start = world_.rank() * gradient.elements();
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

}  // namespace sluice
