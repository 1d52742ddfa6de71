#include "src/nn/linear.h"

#include <utility>

#include <ATen/ops/addmm.h>

#include "sluice/core/error.h"

namespace sluice::nn {
namespace {

using kernels::GemmOperand;

// `operand` with these forms, unless it has come with them.
GemmOperand rounded(const GemmOperand& operand, kernels::Fp8Forms forms) {
  return operand.values.defined() ? kernels::to_fp8(operand.values, forms) : operand;
}

void require_fp8_shape(const std::string& name, const std::vector<int64_t>& shape) {
  if (shape[0] % kFp8Alignment == 0 && shape[1] % kFp8Alignment == 0) return;
  throw InputError("train.precision is fp8, which needs multiples of ", kFp8Alignment,
                   ", but the GEMM of ", name, " is ", join(shape, " x "), ". Use bf16");
}

}  // namespace

Linear::Linear(const UnitBuilder& builder, const LinearSpec& spec) : transposed_(spec.transposed) {
  check(!transposed_ || spec.outputs.size() == 1, "transposed matrices cannot be stacked");
  std::vector<plan::NamedTensor> weights;
  std::vector<plan::NamedTensor> biases;
  for (const auto& [name, width] : spec.outputs) {
    weights.push_back(
        {builder.prefix + name + ".weight",
         transposed_ ? std::vector{spec.inputs, width} : std::vector{width, spec.inputs},
         {.deviation = spec.deviation},
         transposed_});
    biases.push_back({builder.prefix + name + ".bias", {width}});
  }
  weight_ = builder.layout.add_parameter(builder.unit, weights);
  if (spec.bias) bias_ = builder.layout.add_parameter(builder.unit, biases);
  adapters_ = LoraAdapters::add_to(builder, spec);

  cost_.flops = 2 * static_cast<double>(builder.layout.at(weight_).elements());
  if (!builder.layout.trains(weight_)) cost_.frozen_flops = cost_.flops;
  if (builder.layout.fp8) {
    require_fp8_shape(weights[0].name, builder.layout.at(weight_).shape);
    cost_.fp8_flops = cost_.flops;
    // The CPU widens the rounded matrix again.
    rounded_bytes_ = builder.layout.at(weight_).elements() * (builder.runs_references() ? 7 : 1);
    takes_fp8_ = builder.layout.trains(weight_) && !adapters_;
  }
  if (adapters_) cost_.flops += adapters_->flops();
}

kernels::Fp8Forms Linear::input_forms(const Call& call) const {
  return takes_fp8_ && call.in_fp8() ? kernels::Fp8Forms{kernels::Fp8Format::kE4M3, true, true}
                                     : kernels::Fp8Forms{};
}

kernels::Fp8Forms Linear::gradient_forms() const {
  return takes_fp8_ && !bias_ ? kernels::Fp8Forms{kernels::Fp8Format::kE5M2, true, true}
                              : kernels::Fp8Forms{};
}

at::Tensor Linear::forward(const Call& call, const GemmOperand& input) const {
  at::Tensor output = multiply(call, input);
  if (adapters_ && call.adapters) adapters_->add_forward(call, input.values, output);
  return output;
}

at::Tensor Linear::multiply(const Call& call, const GemmOperand& input) const {
  const at::Tensor bias = bias_ ? call.weight(*bias_) : at::Tensor();
  if (call.in_fp8()) {
    return kernels::fp8_product(rounded(input, {.straight = true}).straight(),
                                rounded_weight(call, false), bias);
  }
  const at::Tensor matrix = oriented(call.weight(weight_)).t();
  return bias_ ? at::addmm(bias, input.values, matrix) : input.values.mm(matrix);
}

at::Tensor Linear::backward(const Call& call, const GemmOperand& grad_output,
                            GemmOperand input) const {
  if (bias_ && call.layout.trains(*bias_)) {
    kernels::add_column_sums(call.gradient(*bias_), grad_output.values);
  }
  const at::Tensor grad_narrow =
      adapters_ ? adapters_->backward_weights(call, grad_output.values, input.values)
                : at::Tensor();
  at::Tensor grad_input = call.in_fp8()
                              ? fp8_backward(call, grad_output, std::move(input))
                              : plain_backward(call, grad_output.values, std::move(input.values));
  if (adapters_) adapters_->add_backward_input(call, grad_narrow, grad_input);
  return grad_input;
}

at::Tensor Linear::plain_backward(const Call& call, const at::Tensor& grad_output,
                                  at::Tensor input) const {
  if (call.layout.trains(weight_)) {
    kernels::add_product(call.gradient(weight_), (transposed_ ? input : grad_output).t(),
                         transposed_ ? grad_output : input);
  }
  input.reset();
  return grad_output.mm(oriented(call.weight(weight_)));
}

at::Tensor Linear::fp8_backward(const Call& call, const GemmOperand& grad_output,
                                GemmOperand input) const {
  const bool trains = call.layout.trains(weight_);
  GemmOperand grad =
      rounded(grad_output, {kernels::Fp8Format::kE5M2, /*straight=*/true, /*transposed=*/trains});
  if (trains) {
    input = rounded(input, {.transposed = true});
    kernels::add_fp8_product(call.gradient(weight_), (transposed_ ? input : grad).transposed(),
                             (transposed_ ? grad : input).transposed());
  }
  input = {};
  grad.transposed_fp8.reset();
  return kernels::fp8_product(grad.straight(), rounded_weight(call, true));
}

kernels::Fp8Matrix Linear::rounded_weight(const Call& call, bool transposed) const {
  at::Tensor& scale = call.scales[weight_];
  const bool as_stored = transposed == transposed_;
  const GemmOperand weight = kernels::to_fp8(
      call.weight(weight_), {.straight = as_stored, .transposed = !as_stored}, scale);
  scale = weight.scale;
  return as_stored ? weight.straight() : weight.transposed();
}

}  // namespace sluice::nn
