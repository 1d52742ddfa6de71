#include "src/kernels/lora_activation.h"

#include <limits>

#include <ATen/ops/constant_pad_nd.h>

#include "sluice/core/error.h"
#include "src/kernels/reference.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

bool has_kernel(const LoraActivation& lora, const at::Tensor& input) {
  check(is_gated(lora.kind) && lora.narrow.size(2) <= kMaxFusedRank,
        "these adapters are not fused");
  return input.is_cuda() && input.scalar_type() != at::kFloat && lora.matrices.size(0) % 8 == 0;
}

// The operands as the kernel takes them, with zeros up to a rank that it is built for.
class Padded {
 public:
  explicit Padded(const LoraActivation& lora)
      : real_rank_(lora.narrow.size(2)),
        narrow_(pad(lora.narrow)),
        matrices_(pad(lora.matrices)),
        args_{lora.kind,
              narrow_.size(0),
              matrices_.size(0),
              cuda::LoraActivation::padded(real_rank_),
              buffer_of(narrow_),
              buffer_of(matrices_),
              lora.dropout.probability,
              lora.dropout.key,
              buffer_of(lora.dropout.token_ids)} {}

  const cuda::LoraActivation& args() const { return args_; }

  at::Tensor new_parts(int64_t parts, int64_t rows, int64_t products) const {
    return narrow_.new_empty({parts, rows, products, args_.rank}, at::kFloat);
  }
  at::Tensor sum(const at::Tensor& parts) const { return parts.sum(0).narrow(2, 0, real_rank_); }

 private:
  at::Tensor pad(const at::Tensor& thin) const {
    const int64_t missing = cuda::LoraActivation::padded(real_rank_) - real_rank_;
    return missing > 0 ? at::constant_pad_nd(thin, {0, missing}) : thin;
  }

  int64_t real_rank_;
  at::Tensor narrow_;
  at::Tensor matrices_;
  cuda::LoraActivation args_;
};

}  // namespace

LoraActivationScratch lora_activation_scratch(int64_t width, int64_t rank) {
  const cuda::LoraActivation shape{.tokens = std::numeric_limits<int32_t>::max(),
                                   .width = width,
                                   .rank = cuda::LoraActivation::padded(rank)};
  const int64_t sums = size_of(DType::kFp32) * 3 * shape.rank;
  return {shape.column_parts() * sums, shape.token_parts() * width * sums};
}

LoraActivated activation_forward(const LoraActivation& lora, const at::Tensor& input) {
  if (!has_kernel(lora, input)) return reference::activation_forward(lora, input);
  const Padded padded(lora);
  const cuda::LoraActivation& args = padded.args();
  const at::Tensor output = input.new_empty({args.tokens, args.width});
  const at::Tensor by_token = padded.new_parts(args.column_parts(), args.tokens, 1);
  if constexpr (cuda::kBuilt) {
    cuda::activation_forward(args, buffer_of(input), buffer_of(output), buffer_of(by_token));
  }
  return {output, padded.sum(by_token).squeeze(1)};
}

LoraActivationGradients activation_backward(const LoraActivation& lora,
                                            const at::Tensor& grad_output,
                                            const at::Tensor& input) {
  if (!has_kernel(lora, input)) return reference::activation_backward(lora, grad_output, input);
  const Padded padded(lora);
  const cuda::LoraActivation& args = padded.args();
  const at::Tensor grad_input = input.new_empty(input.sizes());
  const at::Tensor by_token = padded.new_parts(args.column_parts(), args.tokens, 3);
  const at::Tensor by_column = padded.new_parts(args.token_parts(), args.width, 3);
  if constexpr (cuda::kBuilt) {
    cuda::activation_backward(args, buffer_of(grad_output), buffer_of(input), buffer_of(grad_input),
                              buffer_of(by_token), buffer_of(by_column));
  }
  return {grad_input, padded.sum(by_token), padded.sum(by_column)};
}

}  // namespace sluice::kernels
