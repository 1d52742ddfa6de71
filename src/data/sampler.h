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

// Which rows each step takes. It has no state: a step's rows follow from its number. An epoch has
// as many rows as the data, and its last batch may be short.
//
// Without weights, an epoch takes every row once. With them, the sources take turns as evenly as
// their shares allow, and each goes through all of its rows before it repeats one.
class Sampler {
 public:
  struct Source {
    int64_t rows = 0;
    double weight = 1;
  };

  // With no `shuffle` key, rows come in file order.
  Sampler(int64_t rows, int64_t global_batch, std::optional<RandomKey> shuffle)
      : Sampler(std::vector<Source>{{rows}}, global_batch, shuffle) {}
  // The sources' rows follow each other.
  Sampler(const std::vector<Source>& sources, int64_t global_batch,
          std::optional<RandomKey> shuffle);

  int64_t steps_per_epoch() const;
  // `steps_done` counts from 0 and runs on across epochs.
  std::vector<int64_t> batch(int64_t steps_done) const;

 private:
  struct Part {
    int64_t first_row;
    int64_t rows;
    double share;  // of the turns that the parts before it leave
    std::optional<RandomKey> shuffle;
  };

  int64_t row_at(int64_t turn) const;

  std::vector<Part> parts_;
  int64_t rows_ = 0;
  int64_t global_batch_;
};

}  // namespace sluice::data
