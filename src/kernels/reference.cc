#include "src/kernels/reference.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>

#include "sluice/core/numeric.h"

namespace sluice::kernels::reference {
namespace {

at::Tensor fp32(const at::Tensor& tensor) { return tensor.to(at::kFloat); }

at::Tensor row_mean(const at::Tensor& rows) { return rows.mean(-1, /*keepdim=*/true); }

struct Normalized {
  at::Tensor rows;
  at::Tensor scale;  // the reciprocal of each row's spread
};

Normalized normalize(const kernels::Norm& norm, const at::Tensor& input) {
  at::Tensor rows = fp32(input).contiguous();
  if (norm.kind == NormKind::kLayer) rows = rows.sub(row_mean(rows));
  const at::Tensor scale = row_mean(rows.square()).add_(norm.eps).rsqrt_();
  return {rows.mul(scale), scale};
}

at::Tensor gain_of(const kernels::Norm& norm) {
  return norm.kind == NormKind::kOffsetRms ? fp32(norm.weight).add(1) : norm.weight;
}

const char* gelu_form(Activation kind) { return kind == Activation::kGelu ? "none" : "tanh"; }

at::Tensor curve(Activation kind, const at::Tensor& input) {
  return kind == Activation::kSwiGlu ? at::silu(input) : at::gelu(input, gelu_form(kind));
}

at::Tensor curve_backward(Activation kind, const at::Tensor& grad, const at::Tensor& input) {
  return kind == Activation::kSwiGlu ? at::silu_backward(grad, input)
                                     : at::gelu_backward(grad, input, gelu_form(kind));
}

at::Tensor part(const at::Tensor& thin, int adapter) { return fp32(thin.select(1, adapter)); }

at::Tensor term_of(const LoraActivation& lora, int adapter) {
  return part(lora.narrow, adapter).mm(part(lora.matrices, adapter).t());
}

at::Tensor with_terms(const LoraActivation& lora, const at::Tensor& input) {
  return at::cat({term_of(lora, 0), term_of(lora, 1)}, 1).add_(input);
}

at::Tensor dropped(const at::Tensor& values, const kernels::Dropout& mask) {
  return mask.probability > 0 ? values.mul(dropout_factors(mask, 0, values.size(1))) : values;
}

}  // namespace

kernels::Normed norm_forward(const kernels::Norm& norm, const at::Tensor& input,
                             const at::Tensor& residual) {
  const at::Tensor sum = residual.defined() ? input.add(residual) : input;
  const at::Tensor output = normalize(norm, sum).rows.mul_(gain_of(norm));
  if (norm.bias.defined()) output.add_(norm.bias);
  return {sum, output.to(input.scalar_type())};
}

at::Tensor norm_backward(const kernels::Norm& norm, const at::Tensor& grad_output,
                         const at::Tensor& sum, const at::Tensor& grad_residual,
                         const at::Tensor& grad_weight) {
  const auto [rows, scale] = normalize(norm, sum);
  if (grad_weight.defined()) grad_weight.add_(rows.mul(grad_output).flatten(0, -2).sum(0));

  // Normalizing discards the gradient's components along the row itself and along a constant row.
  const at::Tensor grad = fp32(grad_output).mul(gain_of(norm));
  const at::Tensor along_row = row_mean(grad.mul(rows));
  if (norm.kind == NormKind::kLayer) grad.sub_(row_mean(grad));
  grad.sub_(rows.mul_(along_row)).mul_(scale);
  if (grad_residual.defined()) grad.add_(grad_residual);
  return grad.to(sum.scalar_type());
}

void rope(const at::Tensor& to, const at::Tensor& from, const kernels::Rotation& rotation) {
  const at::Tensor angles = rotation.table.index_select(0, rotation.positions).unsqueeze(1);
  const at::Tensor cosine = angles.select(-1, 0);
  const at::Tensor sine = angles.select(-1, 1).mul(rotation.inverse ? -1 : 1);
  const int64_t turned = 2 * rotation.table.size(1);
  const at::Tensor whole = fp32(from);
  const std::vector<at::Tensor> halves = whole.slice(-1, 0, turned).chunk(2, -1);
  to.copy_(at::cat({halves[0].mul(cosine).sub_(halves[1].mul(sine)),
                    halves[1].mul(cosine).add_(halves[0].mul(sine)), whole.slice(-1, turned)},
                   -1));
}

at::Tensor activation_forward(Activation kind, const at::Tensor& input) {
  if (!is_gated(kind)) return curve(kind, input);
  const std::vector<at::Tensor> halves = fp32(input).chunk(2, -1);
  return curve(kind, halves[0]).mul_(halves[1]).to(input.scalar_type());
}

at::Tensor activation_backward(Activation kind, const at::Tensor& grad_output,
                               const at::Tensor& input) {
  if (!is_gated(kind)) return curve_backward(kind, grad_output, input);
  const std::vector<at::Tensor> halves = fp32(input).chunk(2, -1);
  const at::Tensor grad_gate = curve_backward(kind, halves[1].mul(grad_output), halves[0]);
  const at::Tensor grad_up = curve(kind, halves[0]).mul_(grad_output);
  return at::cat({grad_gate, grad_up}, -1).to(input.scalar_type());
}

LoraActivated activation_forward(const LoraActivation& lora, const at::Tensor& input) {
  const at::Tensor output = reference::activation_forward(lora.kind, with_terms(lora, input));
  const at::Tensor seen = dropped(output, lora.dropout).to(input.dtype());
  return {output.to(input.dtype()), fp32(seen).mm(part(lora.matrices, 2))};
}

LoraActivationGradients activation_backward(const LoraActivation& lora,
                                            const at::Tensor& grad_output,
                                            const at::Tensor& input) {
  const at::Tensor whole = with_terms(lora, input);
  const at::Tensor grad_input =
      reference::activation_backward(
          lora.kind, dropped(term_of(lora, 2), lora.dropout).add_(grad_output), whole)
          .to(input.dtype());
  std::vector<at::Tensor> wide = grad_input.chunk(2, 1);
  wide.push_back(
      dropped(reference::activation_forward(lora.kind, whole), lora.dropout).to(input.dtype()));
  std::vector<at::Tensor> by_token;
  std::vector<at::Tensor> by_column;
  for (int i = 0; i < std::ssize(wide); ++i) {
    const at::Tensor values = fp32(wide[i]);
    by_token.push_back(values.mm(part(lora.matrices, i)));
    by_column.push_back(values.t().mm(part(lora.narrow, i)));
  }
  return {grad_input, at::stack(by_token, 1), at::stack(by_column, 1)};
}

at::Tensor dropout_factors(const kernels::Dropout& mask, int64_t first_column, int64_t width) {
  const at::Tensor ids = mask.token_ids.cpu();
  const at::Tensor factors = at::empty({ids.numel(), width}, at::kFloat);
  const float scale = 1 / (1 - mask.probability);
  auto* factor = factors.mutable_data_ptr<float>();
  for (const int64_t id : at::IntArrayRef(ids.const_data_ptr<int64_t>(), ids.numel())) {
    const RandomKey of_token = mask.key.with(static_cast<uint64_t>(id));
    for (int64_t column = first_column; column < first_column + width; ++column) {
      *factor++ = of_token.uniform(column) < mask.probability ? 0 : scale;
    }
  }
  return factors.to(mask.token_ids.device());
}

void dropout(const at::Tensor& values, const kernels::Dropout& mask) {
  values.mul_(dropout_factors(mask, 0, values.size(1)));
}

TargetScores cross_entropy(const at::Tensor& logits, int64_t vocabulary, const at::Tensor& targets,
                           const at::Tensor& weights, double cap) {
  const at::Tensor untrained = targets.eq(kUntrained).unsqueeze(1);
  const at::Tensor columns = targets.clamp_min(0).to(at::kLong).unsqueeze(1);
  const at::Tensor real = logits.narrow(1, 0, vocabulary);
  const at::Tensor bent = cap > 0 ? fp32(real).div(cap).tanh_() : at::Tensor();
  const at::Tensor all = (cap > 0 ? bent.mul(cap) : real).log_softmax(1, at::kFloat);
  const at::Tensor chosen = all.gather(1, columns);
  const at::Tensor hits = chosen.eq(all.amax(1, /*keepdim=*/true)).to(at::kFloat);
  if (weights.defined()) {
    const at::Tensor weight = weights.unsqueeze(1).masked_fill(untrained, 0);
    all.exp_().mul_(weight.neg()).scatter_add_(1, columns, weight);
    real.copy_(cap > 0 ? all.mul_(bent.square_().neg_().add_(1)) : all);
    logits.slice(1, vocabulary).zero_();
  }
  return {chosen.masked_fill_(untrained, 0).squeeze(1), hits.masked_fill_(untrained, 0).squeeze(1)};
}

}  // namespace sluice::kernels::reference
