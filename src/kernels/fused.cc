#include "src/kernels/fused.h"

#include <algorithm>

#include <ATen/ops/addmm.h>

#include "sluice/core/error.h"
#include "src/kernels/cuda/launch.h"
#include "src/kernels/reference.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

// Rows of partial sums for a norm's weight gradient: enough to fill a GPU, also if they are heads.
int64_t count_partials(int64_t rows, int64_t width) {
  return std::min<int64_t>(rows, width > 256 ? 512 : 8192);
}

int64_t heads_in(const at::Tensor& rows) { return rows.dim() == 3 ? rows.size(1) : 1; }

at::Tensor like(const at::Tensor& tensor) { return tensor.new_empty(tensor.sizes()); }

at::Tensor fp32_scratch(const at::Tensor& beside, at::IntArrayRef shape) {
  return beside.new_empty(shape, at::kFloat);
}

}  // namespace

cuda::StridedHeads strided(const at::Tensor& heads) {
  check(heads.select(0, 0).is_contiguous(), "a token's heads are not contiguous");
  return {heads.data_ptr(), heads.stride(0)};
}

cuda::NormArgs Norm::args() const { return {kind, eps, buffer_of(weight), buffer_of(bias)}; }

Normed norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& residual) {
  if (!input.is_cuda()) return reference::norm_forward(norm, input, residual);
  const at::Tensor sum = residual.defined() ? like(input) : at::Tensor();
  const at::Tensor output = like(input);
  if constexpr (cuda::kBuilt) {
    cuda::norm_forward(norm.args(), heads_in(input), strided(input), buffer_of(residual),
                       buffer_of(sum), buffer_of(output));
  }
  return {sum.defined() ? sum : input, output};
}

at::Tensor norm_backward(const Norm& norm, const at::Tensor& grad_output, const at::Tensor& sum,
                         const at::Tensor& grad_residual, const at::Tensor& grad_weight,
                         const at::Tensor& into) {
  if (!sum.is_cuda()) {
    at::Tensor grad = reference::norm_backward(norm, grad_output, sum, grad_residual, grad_weight);
    return into.defined() ? into.copy_(grad) : grad;
  }
  at::Tensor grad_sum = into.defined() ? into : like(sum);
  const int64_t rows = sum.size(0) * heads_in(sum);
  const int64_t width = sum.size(-1);
  const at::Tensor statistics = fp32_scratch(sum, {rows, 2});
  const at::Tensor partials =
      fp32_scratch(sum, {grad_weight.defined() ? count_partials(rows, width) : 0, width});
  if constexpr (cuda::kBuilt) {
    cuda::norm_backward(norm.args(), heads_in(sum), buffer_of(grad_output), strided(sum),
                        buffer_of(grad_residual), strided(grad_sum), buffer_of(statistics),
                        buffer_of(partials));
  }
  if (grad_weight.defined()) grad_weight.add_(partials.sum(0));
  return grad_sum;
}

void rope(const at::Tensor& to, const at::Tensor& from, const Rotation& rotation) {
  if (!from.is_cuda()) {
    reference::rope(to, from, rotation);
  } else if constexpr (cuda::kBuilt) {
    const cuda::RopeShape shape{buffer_of(from.select(0, 0)).dtype, from.size(1), from.size(2),
                                rotation.table.size(1)};
    cuda::rope(shape, strided(to), strided(from), buffer_of(rotation.table),
               buffer_of(rotation.positions), rotation.inverse);
  }
}

at::Tensor activation_forward(Activation kind, const at::Tensor& input) {
  if (!input.is_cuda()) return reference::activation_forward(kind, input);
  const int64_t width = input.size(1) / inputs_per_output(kind);
  at::Tensor output = input.new_empty({input.size(0), width});
  if constexpr (cuda::kBuilt) {
    cuda::activation_forward(kind, width, buffer_of(input), buffer_of(output));
  }
  return output;
}

at::Tensor activation_backward(Activation kind, const at::Tensor& grad_output,
                               const at::Tensor& input) {
  if (!input.is_cuda()) return reference::activation_backward(kind, grad_output, input);
  at::Tensor grad_input = like(input);
  if constexpr (cuda::kBuilt) {
    cuda::activation_backward(kind, grad_output.size(1), buffer_of(grad_output), buffer_of(input),
                              buffer_of(grad_input));
  }
  return grad_input;
}

void dropout(const at::Tensor& values, const Dropout& mask) {
  if (mask.probability == 0) return;
  if (!values.is_cuda()) {
    reference::dropout(values, mask);
  } else if constexpr (cuda::kBuilt) {
    cuda::dropout(buffer_of(values), buffer_of(mask.token_ids), mask.key, mask.probability);
  }
}

TargetScores cross_entropy(const at::Tensor& logits, int64_t vocabulary, const at::Tensor& targets,
                           const at::Tensor& weights, double cap) {
  if (!logits.is_cuda()) return reference::cross_entropy(logits, vocabulary, targets, weights, cap);
  TargetScores scores{fp32_scratch(logits, {logits.size(0)}),
                      fp32_scratch(logits, {logits.size(0)})};
  if constexpr (cuda::kBuilt) {
    cuda::cross_entropy(buffer_of(logits), vocabulary, static_cast<float>(cap), buffer_of(targets),
                        buffer_of(weights), buffer_of(scores.log_probabilities),
                        buffer_of(scores.hits));
  }
  return scores;
}

void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  if (a.is_cuda() && a.scalar_type() != at::kFloat) {
    at::Tensor out = sum;
    at::addmm_out(out, sum, a, b, at::kFloat);
  } else {
    sum.addmm_(a.to(at::kFloat), b.to(at::kFloat));
  }
}

void add_column_sums(const at::Tensor& sum, const at::Tensor& rows) {
  sum.add_(rows.sum(0, /*keepdim=*/false, at::kFloat));
}

void add_rows(const at::Tensor& sum, const at::Tensor& indices, const at::Tensor& rows) {
  // On each device, the one of the two operators that does not add with atomics.
  if (sum.is_cuda()) {
    sum.index_put_({indices.to(at::kLong)}, rows.to(at::kFloat), /*accumulate=*/true);
  } else {
    sum.index_add_(0, indices, rows.to(at::kFloat));
  }
}

}  // namespace sluice::kernels
