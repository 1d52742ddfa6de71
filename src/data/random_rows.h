#pragma once

#include <cstdint>

#include "sluice/core/random.h"
#include "src/data/dataset.h"

namespace sluice {

// Full rows of uniformly drawn tokens, every one of them trained. For benchmarks.
class RandomRows final : public Dataset {
 public:
  struct Shape {
    int64_t rows = 0;
    int64_t sequence_length = 0;
    int64_t vocabulary = 0;
  };

  RandomRows(Shape shape, RandomKey key) : shape_(shape), key_(key) {}

  DatasetCounts counts() const override;
  Row row(int64_t index) const override;

 private:
  Shape shape_;
  RandomKey key_;
};

}  // namespace sluice
