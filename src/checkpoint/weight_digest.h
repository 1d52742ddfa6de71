#pragma once

#include <atomic>
#include <cstdint>

#include "src/plan/layout.h"

namespace sluice::checkpoint {

// Identifies a model by every one of its weights. It is a sum over them, so ranks and threads can
// each add what they read anyway, in any order, and then add up their digests. It is part of the
// checkpoint format: the same weights must always give the same one. Thread safe.
class WeightDigest {
 public:
  // fp32 `values` are the tensor's elements from `first` on.
  void add(const plan::NamedTensor& tensor, int64_t first, Buffer values);
  uint64_t value() const { return sum_; }

 private:
  std::atomic<uint64_t> sum_ = 0;
};

}  // namespace sluice::checkpoint
