#include "src/data/sampler.h"

#include <algorithm>
#include <bit>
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

Sampler::Sampler(int64_t rows, int64_t global_batch, std::optional<RandomKey> shuffle)
    : rows_(rows), global_batch_(global_batch), shuffle_(shuffle) {
  check(rows > 0 && global_batch > 0, "sampling batches of ", global_batch, " from ", rows,
        " rows");
}

int64_t Sampler::steps_per_epoch() const { return ceil_div(rows_, global_batch_); }

std::vector<int64_t> Sampler::batch(int64_t steps_done) const {
  const int64_t epoch = steps_done / steps_per_epoch();
  const int64_t first = steps_done % steps_per_epoch() * global_batch_;
  std::vector<int64_t> rows(std::min(global_batch_, rows_ - first));
  std::iota(rows.begin(), rows.end(), first);
  if (shuffle_)
    std::ranges::transform(rows, rows.begin(), Permutation(rows_, shuffle_->with(epoch)));
  return rows;
}

}  // namespace sluice::data
