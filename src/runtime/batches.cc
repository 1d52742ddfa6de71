#include "src/runtime/batches.h"

#include <algorithm>
#include <array>

#include "src/checkpoint/checksum.h"

namespace sluice::runtime {

GlobalBatch GlobalBatch::read(const data::Dataset& dataset, const std::vector<int64_t>& rows,
                              const plan::ModelLayout& model, World& world) {
  const Share share(std::ssize(rows), world.rank() / model.sequence_parallel,
                    world.size() / model.sequence_parallel);
  GlobalBatch batch{.mine = {.first_row = share.first}, .rows = std::ssize(rows)};
  std::array<double, 3> counts{};
  auto& [tokens, trained_tokens, flops] = counts;
  for (int64_t i = share.first; i < share.end; ++i) {
    const data::Row& row = batch.mine.rows.emplace_back(dataset.row(rows[i]));
    tokens += static_cast<double>(row.tokens.size());
    trained_tokens +=
        static_cast<double>(std::ssize(row.targets) - std::ranges::count(row.targets, kUntrained));
    for (const int32_t length : row.segment_lengths) flops += model.training_flops(length);
  }
  if (world.rank() % model.sequence_parallel > 0)
    counts = {};  // a group's first member speaks for it
  world.all_reduce(counts, Reduction::kSum);
  batch.tokens = static_cast<int64_t>(tokens);
  batch.trained_tokens = static_cast<int64_t>(trained_tokens);
  batch.flops = flops;
  return batch;
}

// The sum of a checksum for each row, so that the ranks can share the reading.
uint64_t data_checksum(const data::Dataset& dataset, World& world) {
  const Share share(dataset.counts().rows, world.rank(), world.size());
  uint64_t sum = 0;
  world.together([&] {
    for (int64_t index = share.first; index < share.end; ++index) {
      data::Row row = dataset.row(index);
      checkpoint::Checksum checksum;
      checksum.add({&index, 1, DType::kInt64});
      for (std::vector<int32_t>* part : {&row.tokens, &row.targets, &row.segment_lengths}) {
        checksum.add({part->data(), std::ssize(*part), DType::kInt32});
      }
      sum += checksum.value();
    }
  });
  uint64_t total = 0;
  for (const uint64_t part : world.all_gather(sum)) total += part;
  return total;
}

}  // namespace sluice::runtime
