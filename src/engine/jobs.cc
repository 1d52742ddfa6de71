#include "src/engine/jobs.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "src/optim/gradient.h"
#include "src/plan/memory.h"

namespace sluice {
namespace {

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
      std::ranges::transform(chunks, operands.begin(), [&](Buffer chunk) {
        if (chunk.empty()) return Buffer{};
        const int64_t group = chunks[0].elements / chunk.elements;
        return chunk.slice(at / group, count / group);
      });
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

Job update_job(const Operation& update, const Storage& storage, const UnitLayout& unit, int rank,
               std::shared_ptr<const StepDecision> verdict) {
  const int64_t shard = update.writes[0].elements;
  Job job{.sites = update.sites};
  for (const Place& place : update.writes) {
    job.operands.push_back({storage[place], storage[place], place.space != Space::kWeights,
                            place.elements > 0 ? shard / place.elements : 1});
  }
  job.operands.push_back({.from = storage[update.reads[0]]});

  const double* squares = storage[update.reads[1]].memory().as<double>();
  job.kernel = [squares, start = rank * shard, decayed = unit.decayed,
                key = RandomKey().with(unit.name), verdict = std::move(verdict)](
                   std::span<const Buffer> chunks, int64_t first, Stream& stream) {
    // Under backward overlap the verdict comes before the gradient, which may yet be non-finite.
    if (!verdict->apply || !std::isfinite(*squares)) return;
    const auto of = [&](Space space) {
      return chunks[std::ranges::find(kUpdatedSpaces, space) - kUpdatedSpaces.begin()];
    };
    adam_update(verdict->adam,
                {.weights = of(Space::kWeights),
                 .remainder = of(Space::kRemainders),
                 .first_moment = of(Space::kFirstMoments),
                 .second_moment = of(Space::kSecondMoments),
                 .gradient = chunks.back(),
                 .decayed = std::clamp<int64_t>(decayed - start - first, 0, chunks[0].elements),
                 .first_scales = of(Space::kFirstScales),
                 .second_scales = of(Space::kSecondScales),
                 .rounding = key.with(verdict->adam.number),
                 .first = start + first},
                stream);
  };
  return job;
}

Job accumulate_job(const Operation& fold, const Storage& storage) {
  const Extent sum = storage[fold.writes[0]];
  const Buffer squares = fold.writes.size() > 1 ? storage[fold.writes[1]].memory() : Buffer{};
  return {.operands = {{.from = storage[fold.reads[0]]}, {sum, sum}},
          .kernel = [squares, add = fold.add](std::span<const Buffer> chunks, int64_t /*first*/,
                                              Stream& stream) {
            accumulate_gradient({chunks[0], chunks[1], add, squares}, stream);
          }};
}

StoredArray StoredArray::slice(int64_t first, int64_t count) const {
  return {values.slice(first, count),
          companion.empty() ? companion : companion.slice(first / group(), count / group()), part};
}

Job write_job(const StoredArray& array, PieceVisitor fill) {
  const auto store = [part = array.part, fill = std::move(fill)](int64_t first, Buffer piece,
                                                                 auto stored) {
    fill(first, piece);
    store_state(part, piece, stored[0], stored[1]);
  };
  return {.operands = operands_of(array, Access::kWrite), .kernel = in_pieces(store)};
}

Job read_job(const StoredArray& array, PieceVisitor use) {
  const auto load = [part = array.part, use = std::move(use)](int64_t first, Buffer piece,
                                                              auto stored) {
    load_state(part, piece, stored[0], stored[1]);
    use(first, piece);
  };
  return {.operands = operands_of(array, Access::kRead), .kernel = in_pieces(load)};
}

Job edit_job(const StoredArray& array, PieceVisitor change) {
  const auto edit = [part = array.part, change = std::move(change)](int64_t first, Buffer piece,
                                                                    auto stored) {
    load_state(part, piece, stored[0], stored[1]);
    change(first, piece);
    store_state(part, piece, stored[0], stored[1]);
  };
  return {.operands = operands_of(array, Access::kBoth), .kernel = in_pieces(edit)};
}

Job mix_job(const StoredArray& reference, const StoredArray& policy, float alpha) {
  const auto mix = [alpha](int64_t /*first*/, Buffer piece, auto stored) {
    load_state(StatePart::kMaster, piece, stored[2], stored[3]);
    if (alpha < 1) {
      std::vector<float> old(piece.elements);
      load_state(StatePart::kShadow, {old.data(), piece.elements, DType::kFp32}, stored[0],
                 stored[1]);
      const std::span mixed(piece.as<float>(), piece.elements);
      std::ranges::transform(old, mixed, mixed.begin(), [alpha](float from, float to) {
        return ((1 - alpha) * from) + (alpha * to);
      });
    }
    store_state(StatePart::kShadow, piece, stored[0], stored[1]);
  };
  Job job{.operands = operands_of(reference, Access::kBoth), .kernel = in_pieces(mix)};
  std::ranges::copy(operands_of(policy, Access::kRead), std::back_inserter(job.operands));
  return job;
}

}  // namespace sluice
