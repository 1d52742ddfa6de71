#include "src/kernels/attention.h"

#include <algorithm>

#include "src/kernels/attention/backends.h"

namespace sluice::kernels {

int64_t Attention::longest() const { return std::ranges::max(segments->lengths); }

int64_t Attention::most_keys() const {
  return sequences != nullptr ? std::ranges::max(sequences->lengths) : longest();
}

std::optional<int64_t> Attention::reach() const {
  if (window == 0 || window >= most_keys()) return std::nullopt;
  return window - 1;
}

std::vector<AttentionBackend> attention_backends(const Attention& attention,
                                                 const at::Tensor& queries) {
  std::vector<AttentionBackend> backends;
  if constexpr (cuda::kBuilt) {
    const int64_t head_dim = queries.size(2);
    if (queries.is_cuda() && queries.scalar_type() != at::kFloat && head_dim % 8 == 0 &&
        head_dim <= 256) {
      // cuDNN on ragged rows is faster than FlashAttention. It belongs before it as soon as
      // AttentionTest has passed with it on a GPU.
      backends = {cudnn_rows_attention(), flash_attention(), cudnn_ragged_attention(),
                  capped_attention()};
    }
  }
  backends.push_back(reference_attention());
  std::erase_if(backends, [&](const auto& it) { return !it.supports(attention, queries); });
  return backends;
}

Attended AttentionBackend::attend(const Attention& attention, const Heads& heads) const {
  Attended attended = forward(attention, heads);
  if (!attention.sinks.defined()) return attended;
  const at::Tensor sums = log_sums(attended);
  const at::Tensor sinks = attention.sinks.to(at::kFloat);
  attended[kOutput].mul_(sums.sub(sinks).sigmoid_().reshape({-1, sinks.size(0), 1}));
  sums.copy_(sums.logaddexp(sinks));
  return attended;
}

at::Tensor AttentionBackend::sinks_backward(const Attention& attention, const Attended& attended,
                                            const at::Tensor& grad_output) const {
  const at::Tensor row_sums =
      attended[kOutput].to(at::kFloat, false, /*copy=*/true).mul_(grad_output).sum(2);
  const at::Tensor shares = attention.sinks.to(at::kFloat).sub(log_sums(attended)).exp_();
  return row_sums.mul_(shares.reshape(row_sums.sizes())).sum(0).neg_();
}

}  // namespace sluice::kernels
