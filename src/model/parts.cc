#include "src/model/parts.h"

#include <utility>

#include <ATen/ops/addmm.h>

#include "sluice/core/error.h"

namespace sluice {
namespace {

// `factor` with these forms, unless it has come with them.
GemmOperand rounded(const GemmOperand& factor, Fp8Forms forms) {
  return factor.values.defined() ? kernels::to_fp8(factor.values, forms) : factor;
}

void add_bias_gradient(const BlockCall& call, std::optional<ParameterId> bias,
                       const at::Tensor& grad_output) {
  if (!bias || !call.layout.trains(*bias)) return;
  call.gradient(*bias).add_(grad_output.sum(0, /*keepdim=*/false, at::kFloat));
}

void require_fp8_shape(const std::string& name, const std::vector<int64_t>& shape) {
  if (shape[0] % kFp8Alignment == 0 && shape[1] % kFp8Alignment == 0) return;
  throw InputError("train.precision is fp8, which needs multiples of ", kFp8Alignment,
                   ", but the GEMM of ", name, " is ", join(shape, " x "), ". Use bf16");
}

}  // namespace

Linear::Linear(const UnitBuilder& builder, int64_t inputs, const std::vector<Projection>& outputs,
               bool bias, float deviation)
    : transposed_(builder.architecture.family == Family::kGpt2) {
  check(!transposed_ || outputs.size() == 1, "transposed matrices cannot be stacked");
  std::vector<NamedTensor> weights;
  std::vector<NamedTensor> biases;
  for (const auto& [name, width] : outputs) {
    weights.push_back({builder.prefix + name + ".weight",
                       transposed_ ? std::vector{inputs, width} : std::vector{width, inputs},
                       {.deviation = deviation},
                       transposed_});
    biases.push_back({builder.prefix + name + ".bias", {width}});
  }
  weight_ = builder.layout.add_parameter(builder.unit, weights);
  if (bias) bias_ = builder.layout.add_parameter(builder.unit, biases);
  adapters_ = LowRank::add_to(builder, inputs, outputs);

  cost_.flops = 2 * static_cast<double>(builder.layout.at(weight_).elements());
  if (!builder.layout.trains(weight_)) cost_.frozen_flops = cost_.flops;
  if (builder.layout.fp8) {
    require_fp8_shape(weights[0].name, builder.layout.at(weight_).shape);
    cost_.fp8_flops = cost_.flops;
    takes_codes_ = builder.layout.trains(weight_) && !adapters_;
  }
  if (adapters_) cost_.flops += adapters_->flops();
}

Fp8Forms Linear::input_forms(const BlockCall& call) const {
  return takes_codes_ && call.in_fp8() ? Fp8Forms{Fp8Format::kE4M3, true, true} : Fp8Forms{};
}

Fp8Forms Linear::gradient_forms() const {
  return takes_codes_ && !bias_ ? Fp8Forms{Fp8Format::kE5M2, true, true} : Fp8Forms{};
}

at::Tensor Linear::forward(const BlockCall& call, const GemmOperand& input) const {
  at::Tensor output = multiply(call, input);
  if (adapters_ && call.adapters) adapters_->add_forward(call, input.values, output);
  return output;
}

at::Tensor Linear::multiply(const BlockCall& call, const GemmOperand& input) const {
  const at::Tensor bias = bias_ ? call.weight(*bias_) : at::Tensor();
  if (call.in_fp8()) {
    return kernels::fp8_product(rounded(input, {.straight = true}).straight(),
                                rounded_weight(call, false), bias);
  }
  const at::Tensor matrix = oriented(call.weight(weight_)).t();
  return bias_ ? at::addmm(bias, input.values, matrix) : input.values.mm(matrix);
}

at::Tensor Linear::backward(const BlockCall& call, const GemmOperand& grad_output,
                            GemmOperand input) const {
  add_bias_gradient(call, bias_, grad_output.values);
  const at::Tensor grad_narrow =
      adapters_ ? adapters_->backward_weights(call, grad_output.values, input.values)
                : at::Tensor();
  at::Tensor grad_input = call.in_fp8()
                              ? differentiate_in_fp8(call, grad_output, std::move(input))
                              : differentiate(call, grad_output.values, std::move(input.values));
  if (adapters_) adapters_->add_backward_input(call, grad_narrow, grad_input);
  return grad_input;
}

at::Tensor Linear::differentiate(const BlockCall& call, const at::Tensor& grad_output,
                                 at::Tensor input) const {
  if (call.layout.trains(weight_)) {
    kernels::add_product(call.gradient(weight_), (transposed_ ? input : grad_output).t(),
                         transposed_ ? grad_output : input);
  }
  input.reset();
  return grad_output.mm(oriented(call.weight(weight_)));
}

at::Tensor Linear::differentiate_in_fp8(const BlockCall& call, const GemmOperand& grad_output,
                                        GemmOperand input) const {
  const bool trains = call.layout.trains(weight_);
  GemmOperand grad =
      rounded(grad_output, {Fp8Format::kE5M2, /*straight=*/true, /*transposed=*/trains});
  if (trains) {
    input = rounded(input, {.transposed = true});
    kernels::add_fp8_product(call.gradient(weight_), (transposed_ ? input : grad).transposed(),
                             (transposed_ ? grad : input).transposed());
  }
  input = {};
  grad.transposed_fp8.reset();
  return kernels::fp8_product(grad.straight(), rounded_weight(call, true));
}

kernels::Fp8Matrix Linear::rounded_weight(const BlockCall& call, bool transposed) const {
  at::Tensor unknown;
  at::Tensor& scale = call.scales != nullptr ? call.scales->known[weight_] : unknown;
  const bool as_stored = transposed == transposed_;
  const GemmOperand weight = kernels::to_fp8(
      call.weight(weight_), {.straight = as_stored, .transposed = !as_stored}, scale);
  scale = weight.scale;
  return as_stored ? weight.straight() : weight.transposed();
}

Normalization::Normalization(const UnitBuilder& builder, const std::string& name, int64_t width)
    : kind_(builder.architecture.norm),
      eps_(builder.architecture.norm_eps),
      weight_(builder.layout.add_parameter(
          builder.unit, {{builder.prefix + name + ".weight", {width}, {.mean = 1}}})) {
  if (kind_ == NormKind::kLayer) {
    bias_ =
        builder.layout.add_parameter(builder.unit, {{builder.prefix + name + ".bias", {width}}});
  }
}

kernels::Norm Normalization::bind(const BlockCall& call) const {
  return {kind_, eps_, call.weight(weight_), bias_ ? call.weight(*bias_) : at::Tensor()};
}

at::Tensor Normalization::forward(const BlockCall& call, const at::Tensor& input) const {
  return kernels::norm_forward(bind(call), input).output;
}

kernels::NormedOperand Normalization::forward(const BlockCall& call, const at::Tensor& input,
                                              const at::Tensor& residual, Fp8Forms forms) const {
  return kernels::norm_forward(bind(call), input, residual, forms);
}

at::Tensor Normalization::backward(const BlockCall& call, const at::Tensor& grad_output,
                                   const at::Tensor& sum, const at::Tensor& grad_residual) const {
  add_bias_gradient(call, bias_, grad_output);
  // The kernel makes the weight's gradient along the way, so a frozen one's is thrown away.
  const at::Tensor grad_weight = call.layout.trains(weight_)
                                     ? call.gradient(weight_)
                                     : sum.new_zeros({sum.size(1)}, at::kFloat);
  return kernels::norm_backward(bind(call), grad_output, sum, grad_residual, grad_weight);
}

}  // namespace sluice
