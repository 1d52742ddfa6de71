// The operators of a mixture of experts. fused.h's conventions hold here too.
//
// Each token makes some choices of experts, and each choice becomes a row. Rows are sorted by
// expert, so that one grouped GEMM serves them all. Their number is known beforehand, so on Hopper
// in bf16 nothing here waits for the host.
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "src/kernels/kinds.h"

namespace sluice::kernels {

struct Choices {
  at::Tensor experts;  // int32 [tokens, chosen]
  at::Tensor weights;  // fp32, likewise
};

// `logits` are fp32 [tokens, experts]. An fp32 `bias` is added to sigmoid scores for choosing, but
// not for weighing. It may be undefined.
Choices route(const RoutingRule& rule, const at::Tensor& logits, const at::Tensor& bias);
// The gradient of the logits.
at::Tensor route_backward(const RoutingRule& rule, const at::Tensor& logits,
                          const at::Tensor& experts, const at::Tensor& grad_weights);

// An expert's rows are in the order of their tokens. All three are int32.
struct Permutation {
  Permutation() = default;
  Permutation(const at::Tensor& experts, int64_t count);

  at::Tensor choice_of_row;  // as an index into Choices' flattened tensors
  at::Tensor row_of_choice;  // [tokens, chosen]
  at::Tensor ends;           // of each expert's rows
};

// A token's row for each of its choices; and the sum of a token's rows. Each is the other's
// backward.
at::Tensor permute(const Permutation& order, const at::Tensor& tokens);
at::Tensor combine(const Permutation& order, const at::Tensor& rows);

// weight * activation(row + bias of its expert). With the weight applied here, and not after the
// last projection, backward does not need that projection's result.
struct Gate {
  Gating kind = Gating::kSwiGlu;
  at::Tensor bias;  // [experts, 2 * width]; may be undefined
  Choices choices;
  at::Tensor choice_of_row;
};
struct GateGradients {
  at::Tensor input;
  at::Tensor weights;
};
at::Tensor gate_forward(const Gate& gate, const at::Tensor& input);
GateGradients gate_backward(const Gate& gate, const at::Tensor& grad_output,
                            const at::Tensor& input);

// Each expert's rows times its own of `matrices`, which are [experts, inputs, outputs] and may be
// the transposes of contiguous ones.
at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           const at::Tensor& ends);
// Whether that waits for nothing on the host, if its matrices have sides of these `sizes`.
bool groups_without_host(const at::TensorOptions& options, at::IntArrayRef sizes);
// sums[e] += a^T b over the rows of expert e, with fp32 `sums`. The product is rounded to the
// factors' type first.
void add_grouped_product(const at::Tensor& sums, const at::Tensor& a, const at::Tensor& b,
                         const at::Tensor& ends);

}  // namespace sluice::kernels
