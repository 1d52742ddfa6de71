// GEMMs whose factors are rounded to fp8, and the operators of fused.h that make such factors. On a
// GPU those scale and round in the same kernel, so their bf16 result never reaches memory.
// fp8_scale.h says how they know the scale.
#pragma once

#include <cstdint>
#include <string>

#include <ATen/core/Tensor.h>

#include "src/kernels/fused.h"
#include "src/kernels/kinds.h"

namespace sluice::kernels {

struct Fp8Matrix {
  at::Tensor fp8;
  at::Tensor scale;  // fp32 [1]: a value is its code times this. NaN if any was not finite.
};

// A GEMM's factor: either its values, or those of its fp8 forms that were asked for.
struct GemmOperand {
  at::Tensor values;
  at::Tensor fp8;
  at::Tensor transposed_fp8;  // with zeros up to a multiple of kFp8Alignment in each row
  at::Tensor scale;

  Fp8Matrix straight() const { return {fp8, scale}; }
  Fp8Matrix transposed() const { return {transposed_fp8, scale}; }
};

// `values` is a contiguous bf16 matrix, whose width is a multiple of kFp8Alignment. It saves time
// to give the `scale` of an earlier rounding of the same values.
GemmOperand to_fp8(const at::Tensor& values, Fp8Forms forms, const at::Tensor& scale = {});

// Each is to_fp8() of its namesake in fused.h, or just that namesake if `forms` asks for none. The
// format must be E4M3 in forward, and E5M2 in backward.
struct NormedOperand {
  at::Tensor sum;
  GemmOperand output;
};
NormedOperand norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& residual,
                           Fp8Forms forms);
GemmOperand activation_forward(Activation kind, const at::Tensor& input, Fp8Forms forms);
GemmOperand activation_backward(Activation kind, const at::Tensor& grad_output,
                                const at::Tensor& input, Fp8Forms forms);

// a b^T + bias, as bf16. `bias` may be undefined.
at::Tensor fp8_product(const Fp8Matrix& a, const Fp8Matrix& b, const at::Tensor& bias = {});
// sum += a b^T, with an fp32 or bf16 `sum`.
void add_fp8_product(const at::Tensor& sum, const Fp8Matrix& a, const Fp8Matrix& b);

// An InputError if the device is a GPU without fp8. The CPU rounds alike, and multiplies in fp32.
void require_fp8(at::Device device);
void require_fp8(const std::string& gpu, int major, int minor);  // by compute capability

}  // namespace sluice::kernels
