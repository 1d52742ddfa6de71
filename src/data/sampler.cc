#include "src/data/sampler.h"

#include <algorithm>
#include <numeric>

#include "sluice/core/error.h"
#include "src/data/permutation.h"

namespace sluice {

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

}  // namespace sluice
