#include "src/kernels/attention.h"

#include <algorithm>

#include "src/kernels/attention/backends.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

// The fastest first. cuDNN's ragged backward has passes of its own over all heads, which outweigh
// its gain if those are narrow and the records short.
[[maybe_unused]] std::vector<AttentionBackend> fused_backends(const Attention& attention,
                                                              int64_t head_dim) {
  if (attention.pages != nullptr) return {paged_attention()};
  if (head_dim < 128 && attention.longest() <= 2048)
    return {cudnn_rows_attention(), cudnn_forward_flash_backward(), flash_attention(),
            cudnn_ragged_attention(), capped_attention()};
  return {cudnn_rows_attention(), cudnn_ragged_attention(), flash_attention(), capped_attention()};
}

}  // namespace

int64_t Attention::longest() const { return std::ranges::max(segments->lengths); }

int64_t Attention::most_keys() const {
  return sequences != nullptr ? std::ranges::max(sequences->lengths) : longest();
}

std::optional<int64_t> Attention::reach() const {
  if (window == 0 || window >= most_keys()) return std::nullopt;
  return window - 1;
}

void store_in_cache(const at::Tensor& cache, const Heads& heads, const at::Tensor& places) {
  if (!cache.is_cuda()) {
    cache[0].index_copy_(0, places.to(at::kLong), heads.keys);
    cache[1].index_copy_(0, places.to(at::kLong), heads.values);
  } else if constexpr (cuda::kBuilt) {
    cuda::store_in_cache(buffer_of(cache), cache.stride(1), strided(heads.keys),
                         strided(heads.values), buffer_of(places));
  }
}

Sequences::Sequences(std::span<const InCache> all, at::Device device) {
  std::vector<int32_t> found;
  for (const auto& [pages, length] : all) {
    for (int64_t position = 0; position < length; ++position)
      found.push_back(place_in_cache(pages, position));
    starts.push_back(narrow<int32_t>(found.size()));
    lengths.push_back(narrow<int32_t>(length));
  }
  starts_on_device = upload(starts, device);
  places = upload(found, device);
}

Heads Sequences::gather(const Heads& cached) const {
  return {cached.queries, cached.keys.index_select(0, places),
          cached.values.index_select(0, places)};
}

bool has_fused_attention(const at::TensorOptions& options, int64_t head_dim) {
  return options.device().is_cuda() && options.dtype() != at::kFloat && head_dim % 8 == 0 &&
         head_dim <= 256;
}

std::vector<AttentionBackend> attention_backends(const Attention& attention,
                                                 const at::Tensor& queries) {
  std::vector<AttentionBackend> backends;
  if constexpr (cuda::kBuilt) {
    if (has_fused_attention(queries.options(), queries.size(2)))
      backends = fused_backends(attention, queries.size(2));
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
