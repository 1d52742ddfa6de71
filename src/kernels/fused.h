// Sluice's fused operators. On a GPU each is one of our kernels; on the CPU it is the function of
// the same name in reference.h.
//
// Activations are contiguous [tokens, width] tensors of fp32, bf16 or fp16, unless said otherwise.
// Arithmetic is fp32, and rounds once at the end. Weights' gradients are fp32, and are added to.
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "sluice/core/random.h"
#include "src/kernels/cuda/launch.h"
#include "src/kernels/kinds.h"

namespace sluice::kernels {

struct Norm {
  NormKind kind = NormKind::kRms;
  float eps = 0;
  at::Tensor weight;
  at::Tensor bias;  // may be undefined

  cuda::NormArgs args() const;
};

struct Normed {
  at::Tensor sum;     // input + residual; the input itself, if there is no residual
  at::Tensor output;  // the norm of `sum`
};

// The input may also be [tokens, heads, width], with any stride between tokens.
Normed norm_forward(const Norm& norm, const at::Tensor& input, const at::Tensor& residual = {});
// The gradient of `sum`: what flows back through the norm, plus `grad_residual` if it is defined.
// `grad_weight` is undefined for a frozen weight. The result goes `into` such heads, if given.
at::Tensor norm_backward(const Norm& norm, const at::Tensor& grad_output, const at::Tensor& sum,
                         const at::Tensor& grad_residual, const at::Tensor& grad_weight,
                         const at::Tensor& into = {});

// [tokens, heads, head_dim], as the kernels take it.
cuda::StridedHeads strided(const at::Tensor& heads);

struct Rotation {
  at::Tensor table;      // fp32 [positions, pairs, 2]: cosine and sine
  at::Tensor positions;  // int32 [tokens]
  bool inverse = false;  // the backward
};

// Rotates element i of each head with element i + pairs, and passes on those beyond 2 * pairs. Both
// tensors are [tokens, heads, head_dim] with any stride between tokens, and may be the same.
void rope(const at::Tensor& to, const at::Tensor& from, const Rotation& rotation);

at::Tensor activation_forward(Activation kind, const at::Tensor& input);
at::Tensor activation_backward(Activation kind, const at::Tensor& grad_output,
                               const at::Tensor& input);

// A mask depends on the key, the token's id and the column alone.
struct Dropout {
  float probability = 0;
  RandomKey key;
  at::Tensor token_ids;  // int64 [tokens]
};

// In place. It is its own backward.
void dropout(const at::Tensor& values, const Dropout& mask);

// Each is fp32 [tokens], and 0 where the target is kUntrained.
struct TargetScores {
  at::Tensor log_probabilities;
  at::Tensor hits;  // 1 where no token is likelier than the target
};

// Columns from `vocabulary` on are padding. With `weights` (fp32 [tokens]), the logits are replaced
// by the gradient of sum(weights * log-probabilities). With a `cap`, a logit counts as
// cap * tanh(logit / cap).
TargetScores cross_entropy(const at::Tensor& logits, int64_t vocabulary, const at::Tensor& targets,
                           const at::Tensor& weights = {}, double cap = 0);

// sum += a b, with an fp32 `sum` whatever the factors are. On a GPU the GEMM itself adds.
void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b);

// sum += each of the rows, with an fp32 `sum`.
void add_column_sums(const at::Tensor& sum, const at::Tensor& rows);

// sum[indices[i]] += rows[i], with an fp32 `sum`, in an order that does not vary.
void add_rows(const at::Tensor& sum, const at::Tensor& indices, const at::Tensor& rows);

}  // namespace sluice::kernels
