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

// Of store_in_fp8().
at::Tensor stored_form(const at::Tensor& matrix, bool straight) {
  const at::Tensor both = matrix.view(at::kFloat8_e4m3fn).view({2, -1});
  return straight ? both[0].view(matrix.sizes()) : both[1].view({matrix.size(1), matrix.size(0)});
}

// Of the gradient, where model.freeze holds only some of the projections that share the GEMM.
void clear_held_parts(const Call& call, plan::ParameterId id) {
  const plan::Parameter& parameter = call.layout.at(id);
  for (const plan::NamedTensor& tensor : parameter.tensors) {
    if (!tensor.is_held) continue;
    call.gradient(id)
        .view(-1)
        .narrow(0, tensor.offset - parameter.offset, tensor.elements())
        .zero_();
  }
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
  weight_ = builder.add_matrix(builder.unit, weights);
  if (spec.bias) bias_ = builder.add(builder.unit, biases);
  adapters_ = LoraAdapters::add_to(builder, spec);

  cost_.flops = 2 * static_cast<double>(builder.layout.at(weight_).elements());
  if (!builder.layout.trains(weight_)) cost_.frozen_flops = cost_.flops;
  if (builder.layout.fp8) {
    require_fp8_shape(weights[0].name, builder.layout.at(weight_).shape);
    cost_.fp8_flops = cost_.flops;
    is_stored_in_fp8_ = builder.options.stores_fp8;
    // The CPU widens the rounded matrix again.
    const int64_t rounded_copies = is_stored_in_fp8_ ? 0 : 1;
    matrix_bytes_ =
        builder.layout.at(weight_).elements() * (builder.runs_references() ? 7 : rounded_copies);
    takes_fp8_ = builder.layout.trains(weight_) && !adapters_;
  }
  matrix_bytes_ += builder.expanded_bytes(weight_);
  reads_input_ = adapters_ || builder.layout.trains(weight_);
}

plan::Cost Linear::cost() const {
  plan::Cost whole = cost_;
  if (adapters_) whole += adapters_->cost();
  return whole;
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
  return multiply(call, input, /*backward=*/false,
                  adapters_ ? adapters_->forward(call, input.values) : at::Tensor(),
                  bias_ ? call.weight(*bias_) : at::Tensor());
}

at::Tensor Linear::backward(const Call& call, const GemmOperand& grad_output,
                            GemmOperand input) const {
  const bool trains = call.layout.trains(weight_);
  if (bias_ && call.layout.trains(*bias_)) {
    kernels::add_column_sums(call.gradient(*bias_), grad_output.values);
    clear_held_parts(call, *bias_);
  }
  const at::Tensor grad_narrow =
      adapters_ ? adapters_->backward_weights(call, grad_output.values, input.values)
                : at::Tensor();
  const kernels::Fp8Forms forms{kernels::Fp8Format::kE5M2, /*straight=*/true,
                                /*transposed=*/trains};
  GemmOperand grad = call.in_fp8() ? rounded(grad_output, forms) : grad_output;
  if (trains) add_weight_gradient(call, grad, input);
  input = {};
  grad.transposed_fp8.reset();
  return multiply(call, grad, /*backward=*/true,
                  adapters_ ? adapters_->backward_input(call, grad_narrow) : at::Tensor());
}

at::Tensor Linear::multiply(const Call& call, const GemmOperand& rows, bool backward,
                            const at::Tensor& sum, const at::Tensor& bias) const {
  if (sum.defined() && bias.defined()) sum.add_(bias);
  if (call.in_fp8()) {
    const auto format = backward ? kernels::Fp8Format::kE5M2 : kernels::Fp8Format::kE4M3;
    const kernels::Fp8Matrix codes = rounded(rows, {format, /*straight=*/true}).straight();
    const kernels::Fp8Matrix matrix = rounded_weight(call, backward);
    if (!sum.defined()) return kernels::fp8_product(codes, matrix, bias);
    kernels::add_fp8_product(sum, codes, matrix);
    return sum;
  }
  check(!is_stored_in_fp8_, "a matrix that is stored in fp8 was used in generation");
  const at::Tensor weight = oriented(call.weight(weight_));
  const at::Tensor matrix = backward ? weight : weight.t();
  if (sum.defined()) return sum.addmm_(rows.values, matrix);
  return bias.defined() ? at::addmm(bias, rows.values, matrix) : rows.values.mm(matrix);
}

void Linear::add_weight_gradient(const Call& call, const GemmOperand& grad_output,
                                 const GemmOperand& input) const {
  const GemmOperand seen = call.in_fp8() ? rounded(input, {.transposed = true}) : input;
  const GemmOperand& rows = transposed_ ? seen : grad_output;
  const GemmOperand& columns = transposed_ ? grad_output : seen;
  if (call.in_fp8()) {
    kernels::add_fp8_product(call.gradient(weight_), rows.transposed(), columns.transposed());
  } else {
    kernels::add_product(call.gradient(weight_), rows.values.t(), columns.values);
  }
  clear_held_parts(call, weight_);
}

kernels::Fp8Matrix Linear::rounded_weight(const Call& call, bool transposed) const {
  const bool as_stored = transposed == transposed_;
  if (is_stored_in_fp8_)
    return {stored_form(call.weight(weight_), as_stored), call.scales.at(weight_)};
  at::Tensor& scale = call.scales[weight_];
  const GemmOperand weight = kernels::to_fp8(
      call.weight(weight_), {.straight = as_stored, .transposed = !as_stored}, scale);
  scale = weight.scale;
  return as_stored ? weight.straight() : weight.transposed();
}

at::Tensor store_in_fp8(const at::Tensor& matrix) {
  const GemmOperand forms = kernels::to_fp8(matrix, {.straight = true, .transposed = true});
  stored_form(matrix, /*straight=*/true).copy_(forms.fp8);
  stored_form(matrix, /*straight=*/false).copy_(forms.transposed_fp8);
  return forms.scale;
}

}  // namespace sluice::nn
