// A gated MLP's activation, with all that LoRA's adapters do to its wide operands. As GEMMs of
// their own, each of the adapters' products would be a pass over one of those. Here they share the
// activation's pass.
//
// With N for the parts of `narrow` and M for those of `matrices`, and the names of fused.h:
//
//   output = activation(input + [N0 M0^T, N1 M1^T])
//   the output's whole gradient = grad_output + dropout(N2 M2^T)
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "src/kernels/fused.h"

namespace sluice::kernels {

// Beyond it, the kernel's partial sums would cost more than the passes that it saves.
inline constexpr int64_t kMaxFusedRank = 32;

struct LoraActivation {
  Activation kind;
  // [tokens, 2, rank]: the narrow products of the gate's adapter and of up's. In backward a third
  // follows: the gradient of the narrow product of the adapter that reads the output.
  at::Tensor narrow;
  at::Tensor matrices;  // [width, 3, rank]: of each of those adapters, the one on this side
  Dropout dropout;      // of the last adapter's input
};

// The products are fp32, and are of the wide operands as they are rounded to the input's type.
struct LoraActivated {
  at::Tensor output;
  at::Tensor by_token;  // [tokens, rank]: dropout(output) M2
};
// W0 and W1 are the halves of the input's gradient, and W2 is dropout(output).
struct LoraActivationGradients {
  at::Tensor input;
  at::Tensor by_token;   // [tokens, 3, rank]: Wi Mi
  at::Tensor by_column;  // [width, 3, rank]: Wi^T Ni
};

// What the kernel's backward takes for its partial sums.
struct LoraActivationScratch {
  int64_t bytes_per_token = 0;
  int64_t fixed_bytes = 0;
};
LoraActivationScratch lora_activation_scratch(int64_t width, int64_t rank);

LoraActivated activation_forward(const LoraActivation& lora, const at::Tensor& input);
LoraActivationGradients activation_backward(const LoraActivation& lora,
                                            const at::Tensor& grad_output, const at::Tensor& input);

}  // namespace sluice::kernels
