#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <ATen/core/Tensor.h>

#include "src/kernels/attention.h"

namespace sluice::nn {

// The keys and values of the sequences that are being generated. Each has a slot of `capacity`
// tokens in every layer.
class KeyValueCache {
 public:
  KeyValueCache(int64_t slots, int64_t capacity) : slots_(slots), capacity_(capacity) {}

  int64_t start_of(int64_t slot) const { return slot * capacity_; }

  // Stores the keys and values at `places`, and returns the queries with all that the layer has.
  kernels::Heads add(const std::string& layer, const kernels::Heads& heads,
                     const at::Tensor& places) {
    at::Tensor& both = layers_[layer];
    if (!both.defined()) {
      both = heads.keys.new_empty({2, start_of(slots_), heads.keys.size(1), heads.keys.size(2)});
    }
    return {heads.queries, both[0].index_copy_(0, places, heads.keys),
            both[1].index_copy_(0, places, heads.values)};
  }

  // The first `tokens` of one slot, to another.
  void copy(int64_t from, int64_t to, int64_t tokens) {
    for (auto& [layer, both] : layers_)
      both.narrow(1, start_of(to), tokens).copy_(both.narrow(1, start_of(from), tokens));
  }

 private:
  int64_t slots_;
  int64_t capacity_;
  std::map<std::string, at::Tensor> layers_;
};

}  // namespace sluice::nn
