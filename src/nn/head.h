#pragma once

#include <cstdint>

#include "src/kernels/sampling.h"
#include "src/nn/embedding.h"
#include "src/nn/norm.h"

namespace sluice::nn {

// A model's head on one micro-batch, as an objective sees it. Both calls give each target's
// log-probability: fp32 [tokens], and 0 where it is kUntrained. `temperature` divides the logits.
class HeadCall {
 public:
  explicit HeadCall(const MicroBatch& batch) : batch_(batch) {}
  virtual ~HeadCall() = default;

  const MicroBatch& batch() const { return batch_; }
  virtual at::Tensor log_probabilities(double temperature) = 0;
  // Differentiates sum(weights * log-probabilities), once. `weights` is fp32 [tokens].
  virtual at::Tensor backward(const at::Tensor& weights, double temperature) = 0;
  // How many of the last call's targets were the likeliest token. Undefined stands for none.
  virtual at::Tensor hits() const = 0;

 private:
  const MicroBatch& batch_;
};

// The last block: the final norm, the logits, and each target's log-probability.
//
// It never holds all logits. It works through the trained tokens in slices, whose size depends on
// the vocabulary and the kind of device alone. An objective drives it, and it saves nothing,
// so only an objective that knows its weights beforehand makes the logits just once.
class Head {
 public:
  struct Result {
    at::Tensor log_probabilities;  // fp32 [tokens]; 0 where the target is kUntrained
    at::Tensor grad_input;
    at::Tensor hits;  // as from HeadCall
  };

  // `embedded` is the embedding's matrix, which a tied head shares.
  Head(const UnitBuilder& builder, const HeadSpec& spec, const EmbeddingSpec& embedding,
       const VocabularyMatrix& embedded);

  // With `weights`, which are fp32 [tokens], it differentiates sum(weights * log-probabilities).
  // `temperature` divides the logits.
  Result run(const Call& call, const at::Tensor& input, const at::Tensor& weights = {},
             double temperature = 1) const;

  // For generation, which does hold the logits of all its sequences: room for those, the logits
  // that follow each row of `input`, and the tokens that kernels::sample() draws from them.
  at::Tensor new_logits(const plan::ModelLayout& layout, int64_t rows, at::Device device) const;
  void compute_logits(const Call& call, const at::Tensor& input, const at::Tensor& logits) const;
  at::Tensor sample(const at::Tensor& logits, kernels::Sampling sampling,
                    const at::Tensor& uniform) const;

 private:
  void project(const Call& call, const at::Tensor& hidden, at::Tensor logits) const;
  Result run_on(const Call& call, const at::Tensor& input, const at::Tensor& targets,
                const at::Tensor& weights, double temperature) const;

  int64_t vocabulary_;
  Normalization norm_;
  VocabularyMatrix matrix_;
  int64_t slice_tokens_;
  double logit_divisor_;
  double soft_cap_;
};

}  // namespace sluice::nn
