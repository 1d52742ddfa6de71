// LibTorch's FlashAttention-2. It runs on Ampere and later, but uses none of Hopper's instructions.
#include <optional>

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <c10/util/ScopeExit.h>

#include "src/kernels/attention/backends.h"

namespace sluice::kernels {
namespace {

bool flash_supports(const Attention& attention, const at::Tensor& /*queries*/) {
  return attention.soft_cap == 0;
}

// Without one, it lays out the log-sum-exp of single queries in another way.
std::optional<int64_t> reach_ahead(const Attention& attention) {
  return attention.reach() || attention.sinks.defined() ? std::optional<int64_t>(0) : std::nullopt;
}

Attended flash_forward(const Attention& attention, const Heads& heads) {
  const at::Tensor& offsets = attention.segments->offsets;
  const Sequences* cached = attention.sequences;
  const SeededDropout seeded(attention, heads.queries.device());
  // With more keys than queries, its causal mask lines up their ends.
  const auto result = at::_flash_attention_forward(
      heads.queries, heads.keys, heads.values, offsets,
      cached != nullptr ? cached->starts_on_device : offsets, attention.longest(),
      attention.most_keys(), attention.dropout.probability, /*is_causal=*/true,
      /*return_debug_mask=*/false, attention.scale, attention.reach(), reach_ahead(attention));
  return {std::get<0>(result).contiguous(), std::get<1>(result).contiguous(), std::get<2>(result),
          std::get<3>(result)};
}

Heads flash_backward(const Attention& attention, const Heads& heads, const Attended& saved,
                     const at::Tensor& grad_output) {
  // The operator takes this choice from a process-wide switch.
  at::Context& context = at::globalContext();
  const auto restore = c10::make_scope_exit([&context, was = context.deterministicAlgorithms(),
                                             warn = context.deterministicAlgorithmsWarnOnly()] {
    context.setDeterministicAlgorithms(was, warn);
  });
  context.setDeterministicAlgorithms(attention.deterministic, /*warn_only=*/false);

  const at::Tensor& offsets = attention.segments->offsets;
  const auto [queries, keys, values] = at::_flash_attention_backward(
      grad_output, heads.queries, heads.keys, heads.values, saved[kOutput], saved[kLogSumExp],
      offsets, offsets, attention.longest(), attention.longest(), attention.dropout.probability,
      /*is_causal=*/true, saved[kRandomSeed], saved[kRandomOffset], attention.scale,
      attention.reach(), reach_ahead(attention));
  return {queries.contiguous(), keys.contiguous(), values.contiguous()};
}

// cuDNN's result, as flash_forward() would have left it.
Attended cudnn_forward(const Attention& attention, const Heads& heads) {
  const Attended attended = cudnn_ragged_attention().forward(attention, heads);
  const at::Tensor unused_seed = heads.queries.new_empty({2}, at::kUInt64);
  return {attended[kOutput], attended[kLogSumExp].t().contiguous(), unused_seed, unused_seed[0]};
}

at::Tensor flash_log_sums(const Attended& attended) { return attended[kLogSumExp].t(); }

}  // namespace

AttentionBackend flash_attention() {
  return {"FlashAttention-2", flash_supports, flash_forward, flash_backward, flash_log_sums};
}

AttentionBackend cudnn_forward_flash_backward() {
  return {"cuDNN, with FlashAttention-2's backward", cudnn_ragged_attention().supports,
          cudnn_forward, flash_backward, flash_log_sums};
}

}  // namespace sluice::kernels
