// cuDNN on full rows, through LibTorch. That builds a plan for every new shape, and has no window.
#include <cmath>

#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>

#include "src/kernels/attention/backends.h"

namespace sluice::kernels {
namespace {

// cuDNN's backward is not to be trusted with unmasked lengths that do not fill its tiles, and some
// of its kernels round the probability of dropout to sixteenths.
bool cudnn_supports(const Attention& attention, const at::Tensor& queries) {
  return attention.segments->full_rows && attention.longest() % 64 == 0 && queries.size(2) <= 128 &&
         !attention.reach() && attention.soft_cap == 0 && !attention.deterministic &&
         attention.sequences == nullptr && std::fmod(attention.dropout.probability * 16, 1.0F) == 0;
}

// [tokens, heads, head_dim] as cuDNN's [rows, heads, length, head_dim], and back, with no copy.
at::Tensor by_rows(const Attention& attention, const at::Tensor& tokens) {
  return tokens.unflatten(0, {-1, attention.longest()}).transpose(1, 2);
}

at::Tensor by_tokens(const at::Tensor& rows) {
  return rows.transpose(1, 2).flatten(0, 1).contiguous();
}

Attended cudnn_forward(const Attention& attention, const Heads& heads) {
  const SeededDropout seeded(attention, heads.queries.device());
  const auto result = at::_scaled_dot_product_cudnn_attention(
      by_rows(attention, heads.queries), by_rows(attention, heads.keys),
      by_rows(attention, heads.values), /*attn_bias=*/std::nullopt, /*compute_log_sumexp=*/true,
      attention.dropout.probability, /*is_causal=*/true, /*return_debug_mask=*/false,
      attention.scale);
  return {by_tokens(std::get<0>(result)), std::get<1>(result), std::get<6>(result),
          std::get<7>(result)};
}

Heads cudnn_backward(const Attention& attention, const Heads& heads, const Attended& saved,
                     const at::Tensor& grad_output) {
  const auto [queries, keys, values] = at::_scaled_dot_product_cudnn_attention_backward(
      by_rows(attention, grad_output), by_rows(attention, heads.queries),
      by_rows(attention, heads.keys), by_rows(attention, heads.values),
      by_rows(attention, saved[kOutput]), saved[kLogSumExp], saved[kRandomSeed],
      saved[kRandomOffset], /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{},
      attention.longest(), attention.longest(), attention.dropout.probability, /*is_causal=*/true,
      attention.scale);
  return {by_tokens(queries), by_tokens(keys), by_tokens(values)};
}

}  // namespace

AttentionBackend cudnn_rows_attention() {
  return {"cuDNN, full rows", cudnn_supports, cudnn_forward, cudnn_backward,
          [](const Attended& it) { return it[kLogSumExp].flatten(2).transpose(1, 2); }};
}

}  // namespace sluice::kernels
