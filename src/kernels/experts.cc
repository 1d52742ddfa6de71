#include "src/kernels/experts.h"

#include <algorithm>
#include <vector>

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>

#include "src/kernels/cuda/launch.h"
#include "src/kernels/reference.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

cuda::GateArgs args_of(const Gate& gate, int64_t width) {
  return {gate.kind,
          width,
          buffer_of(gate.bias),
          buffer_of(gate.choices.experts),
          buffer_of(gate.choices.weights),
          buffer_of(gate.choice_of_row)};
}

// LibTorch's operator takes only matrices whose rows, or columns, start on 16 bytes. Where it has
// no kernel, it does what for_each_expert() does.
bool can_group(const at::TensorOptions& options, at::IntArrayRef sizes) {
  const auto is_aligned = [&](int64_t size) { return size * options.dtype().itemsize() % 16 == 0; };
  return options.device().is_cuda() && std::ranges::all_of(sizes, is_aligned);
}
bool can_group(const at::Tensor& matrices) {
  return can_group(matrices.options(), matrices.sizes().slice(1));
}

// Calls `visit(expert, a function that cuts its rows from a tensor)` for those that have any.
template <class Visit>
void for_each_expert(const at::Tensor& ends, Visit visit) {
  int64_t expert = 0;
  int64_t first = 0;
  for (const int64_t end : download<int32_t>(ends)) {
    if (end > first) visit(expert, [&](const at::Tensor& all) { return all.slice(0, first, end); });
    first = end;
    ++expert;
  }
}

}  // namespace

Choices route(const RoutingRule& rule, const at::Tensor& logits, const at::Tensor& bias) {
  if (!logits.is_cuda()) return reference::route(rule, logits, bias);
  Choices choices{logits.new_empty({logits.size(0), rule.chosen}, at::kInt),
                  logits.new_empty({logits.size(0), rule.chosen})};
  if constexpr (cuda::kBuilt) {
    cuda::route(rule, buffer_of(logits), buffer_of(bias), buffer_of(choices.experts),
                buffer_of(choices.weights));
  }
  return choices;
}

at::Tensor route_backward(const RoutingRule& rule, const at::Tensor& logits,
                          const at::Tensor& experts, const at::Tensor& grad_weights) {
  if (!logits.is_cuda()) return reference::route_backward(rule, logits, experts, grad_weights);
  at::Tensor grad_logits = logits.new_empty(logits.sizes());
  if constexpr (cuda::kBuilt) {
    cuda::route_backward(rule, buffer_of(logits), buffer_of(experts), buffer_of(grad_weights),
                         buffer_of(grad_logits));
  }
  return grad_logits;
}

// On a GPU this is a radix sort, so narrow keys make it shorter.
Permutation::Permutation(const at::Tensor& experts, int64_t count) {
  const auto [sorted, choices] = experts.flatten().to(at::kShort).sort(std::optional(true), 0);
  const at::Tensor rows = at::arange(experts.numel(), experts.options());
  choice_of_row = choices.to(at::kInt);
  row_of_choice = rows.scatter(0, choices, rows).view(experts.sizes());
  ends = at::searchsorted(sorted, at::arange(count, sorted.options()), /*out_int32=*/true,
                          /*right=*/true);
}

at::Tensor permute(const Permutation& order, const at::Tensor& tokens) {
  if (!tokens.is_cuda()) return reference::permute(order, tokens);
  at::Tensor rows = tokens.new_empty({order.choice_of_row.numel(), tokens.size(1)});
  if constexpr (cuda::kBuilt) {
    cuda::permute(tokens.size(1), buffer_of(order.row_of_choice), buffer_of(tokens),
                  buffer_of(rows));
  }
  return rows;
}

at::Tensor combine(const Permutation& order, const at::Tensor& rows) {
  if (!rows.is_cuda()) return reference::combine(order, rows);
  at::Tensor tokens = rows.new_empty({order.row_of_choice.size(0), rows.size(1)});
  if constexpr (cuda::kBuilt) {
    cuda::combine(rows.size(1), buffer_of(order.row_of_choice), buffer_of(rows), buffer_of(tokens));
  }
  return tokens;
}

at::Tensor gate_forward(const Gate& gate, const at::Tensor& input) {
  if (!input.is_cuda()) return reference::gate_forward(gate, input);
  at::Tensor output = input.new_empty({input.size(0), input.size(1) / 2});
  if constexpr (cuda::kBuilt) {
    cuda::gate_forward(args_of(gate, output.size(1)), buffer_of(input), buffer_of(output));
  }
  return output;
}

GateGradients gate_backward(const Gate& gate, const at::Tensor& grad_output,
                            const at::Tensor& input) {
  if (!input.is_cuda()) return reference::gate_backward(gate, grad_output, input);
  const at::Tensor& weights = gate.choices.weights;
  GateGradients grad{input.new_empty(input.sizes()), weights.new_empty(weights.sizes())};
  if constexpr (cuda::kBuilt) {
    cuda::gate_backward(args_of(gate, grad_output.size(1)), buffer_of(grad_output),
                        buffer_of(input), buffer_of(grad.input), buffer_of(grad.weights));
  }
  return grad;
}

at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           const at::Tensor& ends) {
  if (can_group(matrices)) return at::_grouped_mm(rows, matrices, ends);
  at::Tensor result = rows.new_empty({rows.size(0), matrices.size(2)});
  for_each_expert(ends, [&](int64_t expert, const auto& cut) {
    at::Tensor own = cut(result);
    at::mm_out(own, cut(rows), matrices[expert]);
  });
  return result;
}

bool groups_without_host(const at::TensorOptions& options, at::IntArrayRef sizes) {
  if constexpr (cuda::kBuilt) {
    if (!can_group(options, sizes) || options.dtype() != at::kBFloat16) return false;
    const int major = cuda::describe_gpu(options.device().index()).major;
    return major == 9 || major == 10;
  }
  return false;
}

void add_grouped_product(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                         const at::Tensor& ends) {
  if (can_group(a) && can_group(b)) {
    sums.add_(at::_grouped_mm(a.t(), b, ends));
    return;
  }
  for_each_expert(
      ends, [&](int64_t expert, const auto& cut) { sums[expert].add_(cut(a).t().mm(cut(b))); });
}

}  // namespace sluice::kernels
