// The order in which a run takes its rows.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "sluice/core/random.h"

namespace sluice::data {

// A random order of the numbers below `size`, which takes no memory: a Feistel network permutes
// the next power of four, and is applied again until the value falls in range (cycle walking).
class Permutation {
 public:
  Permutation(int64_t size, RandomKey key);

  int64_t operator()(int64_t index) const;

 private:
  uint64_t encrypt(uint64_t value) const;

  int64_t size_;
  RandomKey key_;
  unsigned half_bits_;
};

// Which rows each step takes. It has no state: a step's rows follow from its number.
// Every epoch takes every row once, and its last batch may be short.
class Sampler {
 public:
  // With no `shuffle` key, rows come in file order.
  Sampler(int64_t rows, int64_t global_batch, std::optional<RandomKey> shuffle);

  int64_t steps_per_epoch() const;
  // `steps_done` counts from 0 and runs on across epochs.
  std::vector<int64_t> batch(int64_t steps_done) const;

 private:
  int64_t rows_;
  int64_t global_batch_;
  std::optional<RandomKey> shuffle_;
};

}  // namespace sluice::data
