#pragma once

#include <cstdint>
#include <optional>

#include "src/kernels/fp8.h"
#include "src/nn/context.h"

namespace sluice::nn {

class Normalization {
 public:
  Normalization(const UnitBuilder& builder, const NormSpec& spec);

  at::Tensor forward(const Call& call, const at::Tensor& input) const;
  // Of input + residual, in one kernel. `residual` may be undefined.
  kernels::NormedOperand forward(const Call& call, const at::Tensor& input,
                                 const at::Tensor& residual, kernels::Fp8Forms forms) const;
  // As kernels::norm_backward().
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, const at::Tensor& sum,
                      const at::Tensor& grad_residual = {}, const at::Tensor& into = {}) const;

  int64_t width() const { return spec_.width; }

 private:
  kernels::Norm bind(const Call& call) const;

  NormSpec spec_;
  plan::ParameterId weight_;
  std::optional<plan::ParameterId> bias_;
};

}  // namespace sluice::nn
