#include "src/nn/norm.h"

#include <string>

namespace sluice::nn {

Normalization::Normalization(const UnitBuilder& builder, const NormSpec& spec) : spec_(spec) {
  const auto add = [&](const char* ending, float mean) {
    return builder.add(builder.unit,
                       {{builder.prefix + spec.name + ending, {spec.width}, {.mean = mean}}});
  };
  weight_ = add(".weight", spec.kind == kernels::NormKind::kOffsetRms ? 0 : 1);
  if (spec.kind == kernels::NormKind::kLayer) bias_ = add(".bias", 0);
}

kernels::Norm Normalization::bind(const Call& call) const {
  return {spec_.kind, spec_.eps, call.weight(weight_), bias_ ? call.weight(*bias_) : at::Tensor()};
}

at::Tensor Normalization::forward(const Call& call, const at::Tensor& input) const {
  return kernels::norm_forward(bind(call), input).output;
}

kernels::NormedOperand Normalization::forward(const Call& call, const at::Tensor& input,
                                              const at::Tensor& residual,
                                              kernels::Fp8Forms forms) const {
  return kernels::norm_forward(bind(call), input, residual, forms);
}

at::Tensor Normalization::backward(const Call& call, const at::Tensor& grad_output,
                                   const at::Tensor& sum, const at::Tensor& grad_residual,
                                   const at::Tensor& into) const {
  const bool trains = call.layout.trains(weight_);
  if (bias_ && call.layout.trains(*bias_))
    kernels::add_column_sums(call.gradient(*bias_), grad_output.flatten(0, -2));
  return kernels::norm_backward(bind(call), grad_output, sum, grad_residual,
                                trains ? call.gradient(weight_) : at::Tensor(), into);
}

}  // namespace sluice::nn
