#include "src/nn/rope.h"

#include <cmath>
#include <utility>
#include <vector>

#include "src/kernels/tensor.h"

namespace sluice::nn {

RopeTable::RopeTable(RopeSpec spec, int64_t positions)
    : spec_(std::move(spec)), positions_(positions) {
  if (positions > spec_.original_positions) return;
  spec_.long_frequencies.clear();
  spec_.query_growth = 0;
}

int64_t RopeTable::bytes() const {
  const int64_t pairs = std::ssize(spec_.frequencies) + std::ssize(spec_.long_frequencies);
  return (turns_both_alike() ? 1 : 2) * positions_ * pairs * 2 * size_of(DType::kFp32);
}

// The rows for the long frequencies follow those for the usual ones. Since the queries' growth is
// part of the amplitude, the kernel applies it for free, in backward too.
at::Tensor RopeTable::make_table(double growth) const {
  std::vector<float> table;
  for (const std::vector<float>* frequencies : {&spec_.frequencies, &spec_.long_frequencies}) {
    for (int64_t position = 0; position < positions_; ++position) {
      const int64_t contexts = growth == 0 ? 0 : position / spec_.original_positions;
      const float amplitude =
          spec_.amplitude * static_cast<float>(1 + (growth * std::log1p(contexts)));
      for (const float frequency : *frequencies) {
        const float angle = static_cast<float>(position) * frequency;
        table.insert(table.end(), {std::cos(angle) * amplitude, std::sin(angle) * amplitude});
      }
    }
  }
  return kernels::upload(table, at::kCPU).view({-1, std::ssize(spec_.frequencies), 2});
}

kernels::Rotation RopeTable::rotation(Of heads, const MicroBatch& batch, bool inverse) const {
  if (!of_keys_.defined()) {
    const at::Device device = batch.positions.device();
    of_keys_ = make_table(0).to(device);
    of_queries_ = turns_both_alike() ? of_keys_ : make_table(spec_.query_growth).to(device);
  }
  const at::Tensor is_long =
      switch_length() > 0 ? batch.in_sequences_beyond(switch_length()) : at::Tensor();
  return {heads == Of::kQueries ? of_queries_ : of_keys_,
          is_long.defined() ? batch.positions.add(is_long, positions_) : batch.positions, inverse};
}

}  // namespace sluice::nn
