#include "src/train/batches.h"

#include <algorithm>
#include <array>

namespace sluice {

GlobalBatch GlobalBatch::read(const Dataset& dataset, const std::vector<int64_t>& rows,
                              const ModelLayout& model, World& world) {
  const Share share(std::ssize(rows), world.rank() / model.sequence_parallel,
                    world.size() / model.sequence_parallel);
  GlobalBatch batch{.mine = {.first_row = share.first}, .rows = std::ssize(rows)};
  std::array<double, 3> counts{};
  auto& [tokens, trained_tokens, flops] = counts;
  for (int64_t i = share.first; i < share.end; ++i) {
    const Row& row = batch.mine.rows.emplace_back(dataset.row(rows[i]));
    tokens += static_cast<double>(row.tokens.size());
    trained_tokens +=
        static_cast<double>(std::ssize(row.targets) - std::ranges::count(row.targets, kUntrained));
    for (const int32_t length : row.segment_lengths) flops += model.training_flops(length);
  }
  if (world.rank() % model.sequence_parallel > 0)
    counts = {};  // a team's first member speaks for it
  world.all_reduce(counts, Reduction::kSum);
  batch.tokens = static_cast<int64_t>(tokens);
  batch.trained_tokens = static_cast<int64_t>(trained_tokens);
  batch.flops = flops;
  return batch;
}

}  // namespace sluice
