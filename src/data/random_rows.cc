#include "src/data/random_rows.h"

#include "sluice/core/error.h"

namespace sluice {

DatasetCounts RandomRows::counts() const {
  return {.records = shape_.rows,
          .tokens = shape_.rows * shape_.sequence_length,
          .rows = shape_.rows,
          .longest_row = shape_.sequence_length};
}

Row RandomRows::row(int64_t index) const {
  check(index >= 0 && index < shape_.rows, "there is no row ", index, " of ", shape_.rows);
  const RandomKey key = key_.with(index);
  std::vector<int32_t> ids(shape_.sequence_length + 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i] = static_cast<int32_t>(key.bits(i) % shape_.vocabulary);
  }
  return {.tokens = {ids.begin(), ids.end() - 1},
          .targets = {ids.begin() + 1, ids.end()},
          .segment_lengths = {narrow<int32_t>(shape_.sequence_length)}};
}

}  // namespace sluice
