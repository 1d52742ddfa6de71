// The pieces with weights that blocks are made of.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/kernels/fp8.h"
#include "src/kernels/fused.h"
#include "src/model/block.h"
#include "src/model/low_rank.h"
#include "src/model/unit_builder.h"

namespace sluice {

using kernels::GemmOperand;

// One GEMM that serves one or more of the model's projections, side by side.
class Linear {
 public:
  Linear(const UnitBuilder& builder, int64_t inputs, const std::vector<Projection>& outputs,
         bool bias, float deviation);

  at::Tensor forward(const BlockCall& call, const GemmOperand& input) const;
  // Returns the gradient of `input`, which it lets go of before it makes that.
  at::Tensor backward(const BlockCall& call, const GemmOperand& grad_output,
                      GemmOperand input) const;

  // How the kernel that makes a factor should hand it over. If it gives values instead, as it must
  // where more than the GEMMs read them, they are rounded here.
  Fp8Forms input_forms(const BlockCall& call) const;
  Fp8Forms gradient_forms() const;
  bool takes_codes() const { return takes_codes_; }  // in training

  Cost cost() const { return cost_; }

 private:
  // As [outputs, inputs], which GPT-2 stores the other way round.
  at::Tensor oriented(const at::Tensor& stored) const { return transposed_ ? stored.t() : stored; }

  at::Tensor multiply(const BlockCall& call, const GemmOperand& input) const;
  at::Tensor differentiate(const BlockCall& call, const at::Tensor& grad_output,
                           at::Tensor input) const;
  at::Tensor differentiate_in_fp8(const BlockCall& call, const GemmOperand& grad_output,
                                  GemmOperand input) const;
  // [outputs, inputs] in fp8, or its transpose.
  kernels::Fp8Matrix rounded_weight(const BlockCall& call, bool transposed) const;

  bool transposed_;
  bool takes_codes_ = false;
  ParameterId weight_;
  std::optional<ParameterId> bias_;
  std::optional<LowRank> adapters_;
  Cost cost_;
};

class Normalization {
 public:
  Normalization(const UnitBuilder& builder, const std::string& name, int64_t width);

  at::Tensor forward(const BlockCall& call, const at::Tensor& input) const;
  kernels::NormedOperand forward(const BlockCall& call, const at::Tensor& input,
                                 const at::Tensor& residual, Fp8Forms forms) const;
  at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output, const at::Tensor& sum,
                      const at::Tensor& grad_residual = {}) const;

 private:
  kernels::Norm bind(const BlockCall& call) const;

  NormKind kind_;
  float eps_;
  ParameterId weight_;
  std::optional<ParameterId> bias_;
};

}  // namespace sluice
