// Sluice's own kernel, for decoding from a cache's pages.
#include "src/kernels/attention/backends.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

Attended paged_forward(const Attention& attention, const Heads& heads) {
  const at::Tensor output = heads.queries.new_empty(heads.queries.sizes());
  const cuda::PagedAttention paged{.dtype = buffer_of(output).dtype,
                                   .sequences = narrow<int>(output.size(0)),
                                   .heads = narrow<int>(output.size(1)),
                                   .key_heads = narrow<int>(heads.keys.size(1)),
                                   .head_dim = narrow<int>(output.size(2)),
                                   .window = narrow<int>(attention.window),
                                   .scale = static_cast<float>(attention.scale),
                                   .cap = static_cast<float>(attention.soft_cap),
                                   .positions = buffer_of(attention.pages->positions).as<int32_t>(),
                                   .table = buffer_of(attention.pages->table).as<int32_t>(),
                                   .table_width = narrow<int>(attention.pages->table.size(1)),
                                   .queries = strided(heads.queries),
                                   .keys = strided(heads.keys),
                                   .values = strided(heads.values)};
  const at::Tensor log_sums = output.new_empty({paged.sequences, paged.heads}, at::kFloat);
  const at::Tensor partials =
      log_sums.new_empty({log_sums.numel(), cuda::count_splits(paged), paged.head_dim + 2});
  cuda::attention_forward(paged, buffer_of(partials), buffer_of(output), buffer_of(log_sums));
  return {output, log_sums};
}

}  // namespace

AttentionBackend paged_attention() {
  return {"paged",
          [](const Attention& /*attention*/, const at::Tensor& /*queries*/) { return true; },
          paged_forward, nullptr};
}

}  // namespace sluice::kernels
