#include "src/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include <ATen/Context.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <c10/util/ScopeExit.h>

#include "sluice/core/error.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

enum class Backend : uint8_t { kCudnn, kFlash, kCapped, kReference };

// What the fused back ends leave in Attended.
enum Saved : uint8_t { kOutput, kLogSumExp, kRandomSeed, kRandomOffset };

int64_t longest(const Attention& attention) {
  return std::ranges::max(attention.segments->lengths);
}

int64_t most_keys(const Attention& attention) {
  return attention.sequences != nullptr ? std::ranges::max(attention.sequences->lengths)
                                        : longest(attention);
}

// How many earlier tokens one sees, if the window hides any.
std::optional<int64_t> reach(const Attention& attention) {
  if (attention.window == 0 || attention.window >= most_keys(attention)) return std::nullopt;
  return attention.window - 1;
}

std::optional<int64_t> reach_ahead(const Attention& attention) {
  return reach(attention) ? std::optional<int64_t>(0) : std::nullopt;
}

Backend backend_for(const Attention& attention, const at::Tensor& queries) {
  const int64_t head_dim = queries.size(2);
  if (!queries.is_cuda() || queries.scalar_type() == at::kFloat || head_dim % 8 != 0 ||
      head_dim > 256) {
    return Backend::kReference;
  }
  if (attention.soft_cap > 0) {
    return attention.dropout.probability > 0 ? Backend::kReference : Backend::kCapped;
  }
  // cuDNN's backward is not to be trusted with lengths that do not fill its tiles, and some of its
  // kernels round the probability of dropout to sixteenths.
  const bool exact_dropout = std::fmod(attention.dropout.probability * 16, 1.0F) == 0;
  const bool cudnn = attention.segments->full_rows && longest(attention) % 64 == 0 &&
                     head_dim <= 128 && !reach(attention) && !attention.deterministic &&
                     attention.sequences == nullptr && exact_dropout;
  return cudnn ? Backend::kCudnn : Backend::kFlash;
}

// [tokens, heads, head_dim] as cuDNN's [rows, heads, length, head_dim], and back, with no copy.
at::Tensor by_rows(const Attention& attention, const at::Tensor& tokens) {
  return tokens.unflatten(0, {-1, longest(attention)}).transpose(1, 2);
}

at::Tensor by_tokens(const at::Tensor& rows) {
  return rows.transpose(1, 2).flatten(0, 1).contiguous();
}

Attended cudnn_forward(const Attention& attention, const Heads& heads) {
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
      longest(attention), longest(attention), attention.dropout.probability, /*is_causal=*/true,
      attention.scale);
  return {by_tokens(queries), by_tokens(keys), by_tokens(values)};
}

Attended flash_forward(const Attention& attention, const Heads& heads) {
  const at::Tensor& offsets = attention.segments->offsets;
  const Sequences* cached = attention.sequences;
  // With more keys than queries, its causal mask lines up their ends.
  const auto result = at::_flash_attention_forward(
      heads.queries, heads.keys, heads.values, offsets,
      cached != nullptr ? cached->starts_on_device : offsets, longest(attention),
      most_keys(attention), attention.dropout.probability, /*is_causal=*/true,
      /*return_debug_mask=*/false, attention.scale, reach(attention), reach_ahead(attention),
      cached != nullptr ? std::optional(cached->lengths_on_device) : std::nullopt);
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
      offsets, offsets, longest(attention), longest(attention), attention.dropout.probability,
      /*is_causal=*/true, saved[kRandomSeed], saved[kRandomOffset], attention.scale,
      reach(attention), reach_ahead(attention));
  return {queries.contiguous(), keys.contiguous(), values.contiguous()};
}

[[maybe_unused]] cuda::CappedAttention capped(const Attention& attention, const Heads& heads) {
  const Sequences* cached = attention.sequences;
  const auto* offsets = attention.segments->offsets.const_data_ptr<int32_t>();
  return {.dtype = buffer_of(heads.queries.select(0, 0)).dtype,
          .heads = narrow<int>(heads.queries.size(1)),
          .key_heads = narrow<int>(heads.keys.size(1)),
          .head_dim = narrow<int>(heads.queries.size(2)),
          .segments = narrow<int>(attention.segments->lengths.size()),
          .most_queries = narrow<int>(longest(attention)),
          .most_keys = narrow<int>(most_keys(attention)),
          .window = reach(attention) ? narrow<int>(attention.window) : 0,
          .scale = static_cast<float>(attention.scale),
          .cap = static_cast<float>(attention.soft_cap),
          .query_starts = offsets,
          .key_starts =
              cached != nullptr ? cached->starts_on_device.const_data_ptr<int32_t>() : offsets,
          .key_counts =
              cached != nullptr ? cached->lengths_on_device.const_data_ptr<int32_t>() : nullptr,
          .queries = strided(heads.queries),
          .keys = strided(heads.keys),
          .values = strided(heads.values)};
}

Attended capped_forward([[maybe_unused]] const Attention& attention, const Heads& heads) {
  const at::Tensor output = heads.queries.new_empty(heads.queries.sizes());
  const at::Tensor log_sums = output.new_empty({output.size(0), output.size(1)}, at::kFloat);
  if constexpr (cuda::kBuilt) {
    cuda::attention_forward(capped(attention, heads), buffer_of(output), buffer_of(log_sums));
  }
  return {output, log_sums};
}

Heads capped_backward([[maybe_unused]] const Attention& attention, const Heads& heads,
                      const Attended& saved, const at::Tensor& grad_output) {
  const auto like = [](const at::Tensor& it) { return it.new_empty(it.sizes()); };
  const at::Tensor row_sums = saved[kOutput].to(at::kFloat).mul_(grad_output).sum(2);
  Heads grad{like(heads.queries), like(heads.keys), like(heads.values)};
  if constexpr (cuda::kBuilt) {
    cuda::attention_backward(capped(attention, heads), buffer_of(grad_output.contiguous()),
                             buffer_of(saved[kLogSumExp]), buffer_of(row_sums),
                             buffer_of(grad.queries), buffer_of(grad.keys), buffer_of(grad.values));
  }
  return grad;
}

}  // namespace

Attended attention_forward(const Attention& attention, const Heads& heads) {
  const Backend backend = backend_for(attention, heads.queries);
  if (backend == Backend::kReference) return {reference::attention_forward(attention, heads)};
  if (backend == Backend::kCapped) return capped_forward(attention, heads);
  const auto forward = backend == Backend::kCudnn ? cudnn_forward : flash_forward;
  if (attention.dropout.probability == 0) return forward(attention, heads);

  // Both draw from the device's generator. Seeding it makes a recomputation repeat the mask.
  at::Generator generator = at::globalContext().defaultGenerator(heads.queries.device());
  const auto restore =
      c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
  generator.set_current_seed(attention.fused_seed);
  return forward(attention, heads);
}

Heads attention_backward(const Attention& attention, const Heads& heads, const Attended& attended,
                         const at::Tensor& grad_output) {
  const Backend backend = backend_for(attention, heads.queries);
  if (backend == Backend::kCudnn) return cudnn_backward(attention, heads, attended, grad_output);
  if (backend == Backend::kFlash) return flash_backward(attention, heads, attended, grad_output);
  if (backend == Backend::kCapped) return capped_backward(attention, heads, attended, grad_output);
  return reference::attention_backward(attention, heads, grad_output);
}

}  // namespace sluice::kernels
