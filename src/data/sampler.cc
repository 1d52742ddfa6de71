#include "src/data/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"

namespace sluice::data {
namespace {

// With halves of one or two bits, a Feistel network favours some orders. Both numbers are well
// past that, and cost nothing beside reading a row.
constexpr uint64_t kRounds = 8;
constexpr unsigned kMinHalfBits = 4;

unsigned half_bits_for(int64_t size) {
  const auto bits = static_cast<unsigned>(std::bit_width(static_cast<uint64_t>(size - 1)));
  return std::max((bits + 1) / 2, kMinHalfBits);
}

}  // namespace

Permutation::Permutation(int64_t size, RandomKey key)
    : size_(size), key_(key), half_bits_(half_bits_for(size)) {}

int64_t Permutation::operator()(int64_t index) const {
  check(index >= 0 && index < size_, index, " is outside a permutation of ", size_);
  uint64_t value = encrypt(index);
  while (std::cmp_greater_equal(value, size_)) value = encrypt(value);
  return static_cast<int64_t>(value);
}

uint64_t Permutation::encrypt(uint64_t value) const {
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  uint64_t left = value >> half_bits_;
  uint64_t right = value & mask;
  for (uint64_t round = 0; round < kRounds; ++round) {
    left ^= key_.bits((right * kRounds) + round) & mask;
    std::swap(left, right);
  }
  return (left << half_bits_) | right;
}

Sampler::Sampler(const std::vector<Source>& sources, int64_t global_batch,
                 std::optional<RandomKey> shuffle)
    : global_batch_(global_batch) {
  for (auto source = sources.begin(); source != sources.end(); ++source) {
    check(source->rows > 0 && global_batch > 0, "sampling batches of ", global_batch, " from ",
          source->rows, " rows");
    const double left = std::accumulate(source, sources.end(), 0.0,
                                        [](double sum, Source it) { return sum + it.weight; });
    parts_.push_back({rows_, source->rows, source->weight / left, shuffle});
    if (shuffle) shuffle = shuffle->with("next source");
    rows_ += source->rows;
  }
}

int64_t Sampler::steps_per_epoch() const { return ceil_div(rows_, global_batch_); }

std::vector<int64_t> Sampler::batch(int64_t steps_done) const {
  const int64_t epoch = steps_done / steps_per_epoch();
  const int64_t first = steps_done % steps_per_epoch() * global_batch_;
  std::vector<int64_t> rows(std::min(global_batch_, rows_ - first));
  for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = row_at((epoch * rows_) + first + i);
  return rows;
}

// Of the first n turns, a part takes n * share to the nearest whole number, and the rest go on to
// the parts after it. The last one's share is 1.
int64_t Sampler::row_at(int64_t turn) const {
  for (auto part = parts_.begin();; ++part) {
    const auto taken_of = [&](int64_t turns) {
      return std::llround(static_cast<long double>(turns) * part->share);
    };
    const int64_t taken = taken_of(turn);
    if (taken_of(turn + 1) == taken) {
      turn -= taken;
      continue;
    }
    const int64_t place = taken % part->rows;
    if (!part->shuffle) return part->first_row + place;
    return part->first_row +
           Permutation(part->rows, part->shuffle->with(taken / part->rows))(place);
  }
}

}  // namespace sluice::data
