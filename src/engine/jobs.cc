#include "src/engine/jobs.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "src/optim/gradient.h"
#include "src/plan/memory.h"

namespace sluice::engine {
namespace {

// The part of `chunk` that goes with that slice of `leading`. It may be empty, or grouped.
Buffer part_of(Buffer chunk, Buffer leading, int64_t first, int64_t count) {
  if (chunk.empty()) return chunk;
  const int64_t group = leading.elements / chunk.elements;
  return chunk.slice(first / group, count / group);
}

// Calls `visit(first, fp32 piece, a piece of each operand)` for pieces that fit in a cache.
template <class Visit>
Job::Kernel in_pieces(Visit visit) {
  return [visit = std::move(visit)](std::span<const Buffer> chunks, int64_t first,
                                    Stream& /*stream*/) {
    constexpr int64_t kPiece = 64 * kKiB;
    std::vector<float> piece(std::min(kPiece, chunks[0].elements));
    std::vector<Buffer> operands(chunks.size());
    for (int64_t at = 0; at < chunks[0].elements; at += kPiece) {
      const int64_t count = std::min(kPiece, chunks[0].elements - at);
      std::ranges::transform(chunks, operands.begin(),
                             [&](Buffer chunk) { return part_of(chunk, chunks[0], at, count); });
      visit(first + at, Buffer{piece.data(), count, DType::kFp32}, std::span(operands));
    }
  };
}

enum class Access : uint8_t { kRead, kWrite, kBoth };

std::vector<Operand> operands_of(const StoredArray& array, Access access) {
  const auto operand = [access](const Extent& extent, int64_t group) {
    return Operand{.from = access == Access::kWrite ? Extent() : extent,
                   .to = access == Access::kRead ? Extent() : extent,
                   .group = group};
  };
  return {operand(array.values, 1), operand(array.companion, array.group())};
}

}  // namespace

Job update_job(const plan::Operation& update, const Storage& storage, const plan::UnitLayout& unit,
               int own_shard, std::shared_ptr<const StepDecision> decision) {
  const int64_t shard = update.writes[0].elements;
  Job job{.sites = update.sites};
  for (const plan::Place& place : update.writes) {
    job.operands.push_back({storage[place], storage[place], place.space != plan::Space::kWeights,
                            place.elements > 0 ? shard / place.elements : 1});
  }
  job.operands.push_back({.from = storage[update.reads[0]]});

  const double* squared_norm = storage[update.reads[1]].memory().as<double>();
  job.kernel = [squared_norm, start = own_shard * shard, index = update.unit,
                state = unit.format.state.value(), key = RandomKey().with(unit.name),
                decision = std::move(decision)](std::span<const Buffer> chunks, int64_t first,
                                                Stream& stream) {
    // Under backward overlap the decision comes before the gradient, which may yet be non-finite.
    if (!decision->apply || !std::isfinite(*squared_norm)) return;
    for (const UpdatedRange& range : decision->ranges[index]) {
      const int64_t begin = std::max(range.first, start + first);
      const int64_t count = std::min(range.end, start + first + chunks[0].elements) - begin;
      if (count <= 0) continue;
      const auto part = [&](Buffer chunk) {
        return part_of(chunk, chunks[0], begin - start - first, count);
      };
      const auto of = [&](plan::Space space) {
        return part(
            chunks[std::ranges::find(plan::kUpdatedSpaces, space) - plan::kUpdatedSpaces.begin()]);
      };
      optim::AdamStep step = range.adam;
      step.config.state = state;
      step.gradient_scale = decision->gradient_scale;
      optim::adam_update(step,
                         {.weights = of(plan::Space::kWeights),
                          .remainder = of(plan::Space::kRemainders),
                          .first_moment = of(plan::Space::kFirstMoments),
                          .second_moment = of(plan::Space::kSecondMoments),
                          .gradient = part(chunks.back()),
                          .decayed = std::clamp<int64_t>(range.decayed - begin, 0, count),
                          .first_scales = of(plan::Space::kFirstScales),
                          .second_scales = of(plan::Space::kSecondScales),
                          .rounding = key.with(step.number),
                          .first = begin},
                         stream);
    }
  };
  return job;
}

Job accumulate_job(const plan::Operation& operation, const Storage& storage) {
  const Extent sum = storage[operation.writes[0]];
  const Buffer squared_norm =
      operation.writes.size() > 1 ? storage[operation.writes[1]].memory() : Buffer{};
  return {.operands = {{.from = storage[operation.reads[0]]}, {sum, sum}},
          .kernel = [squared_norm, add = operation.add](std::span<const Buffer> chunks,
                                                        int64_t /*first*/, Stream& stream) {
            optim::accumulate_gradient({chunks[0], chunks[1], add, squared_norm}, stream);
          }};
}

StoredArray StoredArray::slice(int64_t first, int64_t count) const {
  return {values.slice(first, count),
          companion.empty() ? companion : companion.slice(first / group(), count / group()), part};
}

Job write_job(const StoredArray& array, PieceVisitor fill) {
  if (array.values.dtype() == DType::kByte && array.companion.empty()) {
    return {.operands = {{.to = array.values}},
            .kernel = [fill = std::move(fill)](std::span<const Buffer> chunks, int64_t first,
                                               Stream& /*stream*/) { fill(first, chunks[0]); }};
  }
  const auto store = [part = array.part, fill = std::move(fill)](int64_t first, Buffer piece,
                                                                 auto stored) {
    fill(first, piece);
    optim::store_state(part, piece, stored[0], stored[1]);
  };
  return {.operands = operands_of(array, Access::kWrite), .kernel = in_pieces(store)};
}

Job read_job(const StoredArray& array, PieceVisitor use) {
  const auto load = [part = array.part, use = std::move(use)](int64_t first, Buffer piece,
                                                              auto stored) {
    optim::load_state(part, piece, stored[0], stored[1]);
    use(first, piece);
  };
  return {.operands = operands_of(array, Access::kRead), .kernel = in_pieces(load)};
}

Job edit_job(const StoredArray& array, PieceVisitor change) {
  const auto edit = [part = array.part, change = std::move(change)](int64_t first, Buffer piece,
                                                                    auto stored) {
    optim::load_state(part, piece, stored[0], stored[1]);
    change(first, piece);
    optim::store_state(part, piece, stored[0], stored[1]);
  };
  return {.operands = operands_of(array, Access::kBoth), .kernel = in_pieces(edit)};
}

Job mix_job(const StoredArray& shadow, const StoredArray& master, float alpha) {
  const auto mix = [alpha](int64_t /*first*/, Buffer piece, auto stored) {
    optim::load_state(optim::StatePart::kMaster, piece, stored[2], stored[3]);
    if (alpha < 1) {
      std::vector<float> old(piece.elements);
      optim::load_state(optim::StatePart::kShadow, {old.data(), piece.elements, DType::kFp32},
                        stored[0], stored[1]);
      const std::span mixed(piece.as<float>(), piece.elements);
      std::ranges::transform(old, mixed, mixed.begin(), [alpha](float from, float to) {
        return ((1 - alpha) * from) + (alpha * to);
      });
    }
    optim::store_state(optim::StatePart::kShadow, piece, stored[0], stored[1]);
  };
  Job job{.operands = operands_of(shadow, Access::kBoth), .kernel = in_pieces(mix)};
  std::ranges::copy(operands_of(master, Access::kRead), std::back_inserter(job.operands));
  return job;
}

}  // namespace sluice::engine
