// The operators of the headers below in plain ATen: what the CPU runs, and what the kernels are
// tested against. They work on any device.
#pragma once

#include "src/kernels/experts.h"
#include "src/kernels/fused.h"
#include "src/kernels/lora_activation.h"

namespace sluice::kernels::reference {

kernels::Normed norm_forward(const kernels::Norm& norm, const at::Tensor& input,
                             const at::Tensor& residual);
at::Tensor norm_backward(const kernels::Norm& norm, const at::Tensor& grad_output,
                         const at::Tensor& sum, const at::Tensor& grad_residual,
                         const at::Tensor& grad_weight);

void rope(const at::Tensor& to, const at::Tensor& from, const kernels::Rotation& rotation);

at::Tensor activation_forward(Activation kind, const at::Tensor& input);
at::Tensor activation_backward(Activation kind, const at::Tensor& grad_output,
                               const at::Tensor& input);

LoraActivated activation_forward(const LoraActivation& lora, const at::Tensor& input);
LoraActivationGradients activation_backward(const LoraActivation& lora,
                                            const at::Tensor& grad_output, const at::Tensor& input);

// What dropout multiplies by, for `width` columns from `first_column` on: fp32 [tokens, width].
at::Tensor dropout_factors(const kernels::Dropout& mask, int64_t first_column, int64_t width);
void dropout(const at::Tensor& values, const kernels::Dropout& mask);

TargetScores cross_entropy(const at::Tensor& logits, int64_t vocabulary, const at::Tensor& targets,
                           const at::Tensor& weights, double cap = 0);

Choices route(const RoutingRule& rule, const at::Tensor& logits, const at::Tensor& bias);
at::Tensor route_backward(const RoutingRule& rule, const at::Tensor& logits,
                          const at::Tensor& experts, const at::Tensor& grad_weights);
at::Tensor permute(const Permutation& order, const at::Tensor& tokens);
at::Tensor combine(const Permutation& order, const at::Tensor& rows);
at::Tensor gate_forward(const Gate& gate, const at::Tensor& input);
GateGradients gate_backward(const Gate& gate, const at::Tensor& grad_output,
                            const at::Tensor& input);

}  // namespace sluice::kernels::reference
