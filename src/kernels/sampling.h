#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "src/kernels/kinds.h"

namespace sluice::kernels {

// They apply in this order, as in transformers. Ids are int64, and any tensor may be undefined.
struct Sampling {
  double soft_cap = 0;  // unless it is 0, a logit counts as cap * tanh(logit / cap)
  at::Tensor repeated;  // [rows, n]: the penalty applies once, however often an id is listed
  double repetition_penalty = 1;
  at::Tensor banned;       // [rows, n], filled up with the size of the vocabulary
  at::Tensor suppressed;   // in all rows
  double temperature = 1;  // 0: the likeliest token
  int64_t top_k = 0;       // 0: all. Ties with the last are kept.
  double top_p = 1;        // the fewest likeliest tokens that have this much probability
  double min_p = 0;        // as a share of the likeliest token's probability
};

// Anything beyond a temperature takes this much memory: scores, probabilities, and for top_p their
// sorted copies, order and sums.
inline constexpr int64_t kRowsSampledAtOnce = 64;
inline constexpr int64_t kSamplingBytesPerLogit = 56;

// One token, as int64, for each row of `logits`: the first at which the cumulative probability
// passes that row's number in `uniform`, which is fp64 in [0, 1). Nothing waits for the host.
at::Tensor sample(const at::Tensor& logits, const Sampling& sampling, const at::Tensor& uniform);

}  // namespace sluice::kernels
