// Sluice's own kernel, for the soft cap that the others lack.
#include "sluice/core/error.h"
#include "src/kernels/attention/backends.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

bool capped_supports(const Attention& attention, const at::Tensor& /*queries*/) {
  return attention.soft_cap > 0 && attention.dropout.probability == 0;
}

cuda::CappedAttention capped(const Attention& attention, const Heads& heads) {
  const Sequences* cached = attention.sequences;
  const auto* offsets = attention.segments->offsets.const_data_ptr<int32_t>();
  return {.dtype = buffer_of(heads.queries.select(0, 0)).dtype,
          .heads = narrow<int>(heads.queries.size(1)),
          .key_heads = narrow<int>(heads.keys.size(1)),
          .head_dim = narrow<int>(heads.queries.size(2)),
          .segments = narrow<int>(attention.segments->lengths.size()),
          .most_queries = narrow<int>(attention.longest()),
          .most_keys = narrow<int>(attention.most_keys()),
          .window = attention.reach() ? narrow<int>(attention.window) : 0,
          .scale = static_cast<float>(attention.scale),
          .cap = static_cast<float>(attention.soft_cap),
          .query_starts = offsets,
          .key_starts =
              cached != nullptr ? cached->starts_on_device.const_data_ptr<int32_t>() : offsets,
          .queries = strided(heads.queries),
          .keys = strided(heads.keys),
          .values = strided(heads.values)};
}

Attended capped_forward(const Attention& attention, const Heads& heads) {
  const at::Tensor output = heads.queries.new_empty(heads.queries.sizes());
  const at::Tensor log_sums = output.new_empty({output.size(0), output.size(1)}, at::kFloat);
  cuda::attention_forward(capped(attention, heads), buffer_of(output), buffer_of(log_sums));
  return {output, log_sums};
}

Heads capped_backward(const Attention& attention, const Heads& heads, const Attended& saved,
                      const at::Tensor& grad_output) {
  const auto like = [](const at::Tensor& it) { return it.new_empty(it.sizes()); };
  const at::Tensor row_sums = saved[kOutput].to(at::kFloat).mul_(grad_output).sum(2);
  Heads grad{like(heads.queries), like(heads.keys), like(heads.values)};
  cuda::attention_backward(capped(attention, heads), buffer_of(grad_output.contiguous()),
                           buffer_of(saved[kLogSumExp]), buffer_of(row_sums),
                           buffer_of(grad.queries), buffer_of(grad.keys), buffer_of(grad.values));
  return grad;
}

}  // namespace

AttentionBackend capped_attention() {
  return {"soft cap", capped_supports, capped_forward, capped_backward};
}

}  // namespace sluice::kernels
