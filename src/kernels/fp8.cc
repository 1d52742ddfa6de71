#include "src/kernels/fp8.h"

#include <tuple>

#include "sluice/core/error.h"
#include "src/kernels/cuda/launch.h"
#include "src/kernels/fp8_scale.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

constexpr int64_t kGemmWorkspaceBytes = 32 * kMiB;  // as cuBLAS advises for Hopper

// The tensors for a matrix of `width` that is made from the rows of `input`.
class Rounding {
 public:
  Rounding(const at::Tensor& input, int64_t width, Fp8Forms forms, const at::Tensor& scale = {})
      : format_(forms.format), rows_(input.size(0)) {
    check(input.scalar_type() == at::kBFloat16 && width % kFp8Alignment == 0,
          "no fp8 for this matrix");
    const auto type = format_ == Fp8Format::kE4M3 ? at::kFloat8_e4m3fn : at::kFloat8_e5m2;
    if (forms.straight) result_.fp8 = input.new_empty({rows_, width}, type);
    if (forms.transposed) {
      result_.transposed_fp8 = input.new_empty({width, round_up(rows_, kFp8Alignment)}, type);
    }
    result_.scale = scale.defined() ? scale : input.new_empty({1}, at::kFloat);
    if (!scale.defined()) peaks_ = input.new_zeros({2}, at::kFloat);
  }

  const GemmOperand& result() const { return result_; }

  cuda::Fp8Result for_gpu() const {
    return {format_,
            rows_,
            buffer_of(result_.fp8),
            buffer_of(result_.transposed_fp8),
            buffer_of(result_.scale),
            buffer_of(peaks_)};
  }

  void fill_on_cpu(const at::Tensor& values) const {
    if (peaks_.defined()) {
      const auto peak = [](const at::Tensor& rows) { return rows.abs().amax().item<float>(); };
      const at::Tensor sample = values.slice(0, first_sampled_row(rows_), rows_, kFp8SampleStride);
      result_.scale.fill_(final_scale(format_, {peak(sample), peak(values)}));
    }
    const at::Tensor scaled = values.to(at::kFloat).div_(result_.scale);
    if (result_.fp8.defined()) result_.fp8.copy_(scaled);
    if (result_.transposed_fp8.defined()) {
      result_.transposed_fp8.zero_().narrow(1, 0, rows_).copy_(scaled.t());
    }
  }

 private:
  Fp8Format format_;
  int64_t rows_;
  GemmOperand result_;
  at::Tensor peaks_;  // undefined if the scale is known
};

bool is_fused(const at::Tensor& input, Fp8Forms forms) { return input.is_cuda() && forms.any(); }

GemmOperand in_forms(const at::Tensor& values, Fp8Forms forms) {
  return forms.any() ? to_fp8(values, forms) : GemmOperand{values};
}

at::Tensor product_on_cpu(const Fp8Matrix& a, const Fp8Matrix& b) {
  return a.fp8.to(at::kFloat).mm(b.fp8.to(at::kFloat).t()).mul_(a.scale).mul_(b.scale);
}

void multiply_on_gpu(const at::Tensor& result, const Fp8Matrix& a, const Fp8Matrix& b,
                     const at::Tensor& bias, bool adds) {
  const auto operand = [](const Fp8Matrix& matrix) {
    const bool wide = matrix.fp8.scalar_type() == at::kFloat8_e5m2;
    return cuda::Fp8Operand{buffer_of(matrix.fp8), buffer_of(matrix.scale), matrix.fp8.size(0),
                            wide ? Fp8Format::kE5M2 : Fp8Format::kE4M3};
  };
  const at::Tensor workspace = result.new_empty({kGemmWorkspaceBytes}, at::kByte);
  if constexpr (cuda::kBuilt) {
    cuda::fp8_gemm(operand(a), operand(b), buffer_of(bias), buffer_of(result), adds,
                   buffer_of(workspace));
  }
}

}  // namespace

GemmOperand to_fp8(const at::Tensor& values, Fp8Forms forms, const at::Tensor& scale) {
  const Rounding rounding(values, values.size(1), forms, scale);
  if (!values.is_cuda()) {
    rounding.fill_on_cpu(values);
  } else if constexpr (cuda::kBuilt) {
    cuda::round_to_fp8(buffer_of(values), rounding.for_gpu());
  }
  return rounding.result();
}

NormedOperand norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& residual,
                           Fp8Forms forms) {
  if (!is_fused(input, forms)) {
    const auto [sum, output] = norm_forward(norm, input, residual);
    return {sum, in_forms(output, forms)};
  }
  const Rounding rounding(input, input.size(1), forms);
  const at::Tensor sum = residual.defined() ? input.new_empty(input.sizes()) : at::Tensor();
  const at::Tensor statistics = input.new_empty({input.size(0), 2}, at::kFloat);
  if constexpr (cuda::kBuilt) {
    cuda::norm_forward(norm.args(), buffer_of(input), buffer_of(residual), buffer_of(sum),
                       buffer_of(statistics), rounding.for_gpu());
  }
  return {sum.defined() ? sum : input, rounding.result()};
}

GemmOperand activation_forward(Activation kind, const at::Tensor& input, Fp8Forms forms) {
  if (!is_fused(input, forms)) return in_forms(activation_forward(kind, input), forms);
  const int64_t width = input.size(1) / inputs_per_output(kind);
  const Rounding rounding(input, width, forms);
  if constexpr (cuda::kBuilt) {
    cuda::activation_forward(kind, width, buffer_of(input), rounding.for_gpu());
  }
  return rounding.result();
}

GemmOperand activation_backward(Activation kind, const at::Tensor& grad_output,
                                const at::Tensor& input, Fp8Forms forms) {
  if (!is_fused(input, forms))
    return in_forms(activation_backward(kind, grad_output, input), forms);
  const Rounding rounding(input, input.size(1), forms);
  if constexpr (cuda::kBuilt) {
    cuda::activation_backward(kind, grad_output.size(1), buffer_of(grad_output), buffer_of(input),
                              rounding.for_gpu());
  }
  return rounding.result();
}

at::Tensor fp8_product(const Fp8Matrix& a, const Fp8Matrix& b, const at::Tensor& bias) {
  if (!a.fp8.is_cuda()) {
    const at::Tensor product = product_on_cpu(a, b);
    return (bias.defined() ? product.add_(bias) : product).to(at::kBFloat16);
  }
  at::Tensor product = a.fp8.new_empty({a.fp8.size(0), b.fp8.size(0)}, at::kBFloat16);
  multiply_on_gpu(product, a, b, bias, /*adds=*/false);
  return product;
}

void add_fp8_product(const at::Tensor& sum, const Fp8Matrix& a, const Fp8Matrix& b) {
  if (sum.is_cuda()) {
    multiply_on_gpu(sum, a, b, {}, /*adds=*/true);
  } else {
    sum.add_(product_on_cpu(a, b));
  }
}

void require_fp8(at::Device device) {
  if constexpr (cuda::kBuilt) {
    if (!device.is_cuda()) return;
    const auto [name, major, minor] = cuda::describe_gpu(device.index());
    require_fp8(name, major, minor);
  }
}

void require_fp8(const std::string& gpu, int major, int minor) {
  if (std::tuple(major, minor) >= std::tuple(8, 9)) return;
  throw InputError("train.precision is fp8, but the ", gpu, " has compute capability ", major, ".",
                   minor, "; fp8 needs 8.9 or later: Ada, Hopper or Blackwell. Use bf16");
}

}  // namespace sluice::kernels
