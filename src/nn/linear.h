#pragma once

#include <cstdint>
#include <optional>

#include "src/kernels/fp8.h"
#include "src/nn/context.h"
#include "src/nn/lora.h"

namespace sluice::nn {

// One GEMM that serves one or more of the model's projections, side by side.
class Linear {
 public:
  Linear(const UnitBuilder& builder, const LinearSpec& spec);

  at::Tensor forward(const Call& call, const kernels::GemmOperand& input) const;
  // Returns the gradient of `input`, which it lets go of before it makes that.
  at::Tensor backward(const Call& call, const kernels::GemmOperand& grad_output,
                      kernels::GemmOperand input) const;

  // For a caller that does the adapters' work: the frozen GEMM alone, added to `sum` if that is
  // defined.
  at::Tensor frozen_forward(const Call& call, const at::Tensor& input,
                            const at::Tensor& sum = {}) const {
    return multiply(call, {input}, /*backward=*/false, sum);
  }
  at::Tensor frozen_backward(const Call& call, const at::Tensor& grad_output,
                             const at::Tensor& sum = {}) const {
    return multiply(call, {grad_output}, /*backward=*/true, sum);
  }
  const LoraAdapters& adapters() const { return adapters_.value(); }
  plan::Cost frozen_cost() const { return cost_; }

  // How the kernel that makes an operand should hand it over. If it gives values instead, as it
  // must where more than the GEMMs read them, they are rounded here.
  kernels::Fp8Forms input_forms(const Call& call) const;
  kernels::Fp8Forms gradient_forms() const;
  bool takes_fp8() const { return takes_fp8_; }  // in training
  // Else its backward needs no input, since that makes only the gradients of trained weights.
  bool reads_input() const { return reads_input_; }

  plan::Cost cost() const;
  // Its temporaries: the adapters' for each token, and its matrix expanded or in fp8.
  int64_t scratch_bytes_per_token() const {
    return adapters_ ? adapters_->scratch_bytes_per_token() : 0;
  }
  int64_t matrix_bytes() const { return matrix_bytes_; }

 private:
  // As [outputs, inputs], whichever way it is stored.
  at::Tensor oriented(const at::Tensor& stored) const { return transposed_ ? stored.t() : stored; }

  // The product with its matrix, or in backward with the transpose, added to `sum` if that is
  // defined. In fp8 it rounds the rows, unless they have come rounded.
  at::Tensor multiply(const Call& call, const kernels::GemmOperand& rows, bool backward,
                      const at::Tensor& sum, const at::Tensor& bias = {}) const;
  void add_weight_gradient(const Call& call, const kernels::GemmOperand& grad_output,
                           const kernels::GemmOperand& input) const;
  // [outputs, inputs] in fp8, or its transpose.
  kernels::Fp8Matrix rounded_weight(const Call& call, bool transposed) const;

  bool transposed_;
  bool takes_fp8_ = false;
  bool reads_input_ = true;
  bool is_stored_in_fp8_ = false;
  plan::ParameterId weight_;
  std::optional<plan::ParameterId> bias_;
  std::optional<LoraAdapters> adapters_;
  plan::Cost cost_;  // without the adapters
  int64_t matrix_bytes_ = 0;
};

// Overwrites a bf16 matrix with its two forms in fp8, which take the same room. Returns their
// scale. That is how a Linear expects its matrix under DecoderOptions::stores_fp8.
at::Tensor store_in_fp8(const at::Tensor& matrix);

}  // namespace sluice::nn
