#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "src/kernels/fused.h"
#include "src/nn/context.h"

namespace sluice::nn {

// RoPE's cosines and sines, which are made on first use.
class RopeTable {
 public:
  enum class Of : uint8_t { kQueries, kKeys };

  RopeTable(RopeSpec spec, int64_t positions);

  kernels::Rotation rotation(Of heads, const MicroBatch& batch, bool inverse = false) const;
  // Whether queries and keys may be turned in one call.
  bool turns_both_alike() const { return spec_.query_growth == 0; }

  int64_t bytes() const;
  // A sequence that grows past this length is turned in another way from its start. 0 for none.
  int64_t switch_length() const {
    return spec_.long_frequencies.empty() ? 0 : spec_.original_positions;
  }

 private:
  at::Tensor make_table(double growth) const;

  RopeSpec spec_;  // without what so few positions have no use for
  int64_t positions_;
  mutable at::Tensor of_keys_;
  mutable at::Tensor of_queries_;
};

// A decoder's tables, by the spec that its layers share.
using RopeTables = std::map<const RopeSpec*, RopeTable>;

}  // namespace sluice::nn
