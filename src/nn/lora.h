// What a LoRA run trains beside the frozen model.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/nn/context.h"

namespace sluice::nn {

// Of a `down` matrix, with the variance of PEFT's uniform draw. An `up` matrix starts at zero.
plan::Initializer adapter_initializer(int64_t inputs);

// LoRA's adapters beside one frozen GEMM. To each projection that is a target they add
//
//   up(scale * down(dropout(input)))
//
// The projections read the same input, so their `down` matrices are stacked and share one mask.
// Nothing is saved: the narrow product in the middle is cheaper to make again.
//
// Their products are bound by memory and the frozen GEMM is not. So they write their term first,
// and that GEMM adds to it at no cost, where adding afterwards would read and write its result
// again.
class LoraAdapters {
 public:
  static bool adapts(const UnitBuilder& builder, const Projection& projection);
  // Nothing if none of the spec's projections is a target.
  static std::optional<LoraAdapters> add_to(const UnitBuilder& builder, const LinearSpec& spec);

  // Their term of the output.
  at::Tensor forward(const Call& call, const at::Tensor& input) const {
    return widen(call, narrow(call, dropped(call, input)));
  }
  // Returns the gradient of the narrow product, for backward_input().
  at::Tensor backward_weights(const Call& call, const at::Tensor& grad_output,
                              const at::Tensor& input) const;

  // Forward takes these steps. A narrow product is [tokens, rank] for each target, side by side.
  // If the call leaves the adapters out it is zero, and the GEMMs stay the same.
  at::Tensor dropped(const Call& call, const at::Tensor& input) const;
  at::Tensor narrow(const Call& call, const at::Tensor& dropped) const;
  // Their term of the output. It is zero where they do not reach.
  at::Tensor widen(const Call& call, const at::Tensor& narrow) const;

  // Backward takes these. A narrow product and its gradient each include the scale.
  at::Tensor grad_narrow(const Call& call, const at::Tensor& grad_output) const;
  void add_up_gradients(const Call& call, const at::Tensor& grad_output,
                        const at::Tensor& narrow) const;
  void add_down_gradient(const Call& call, const at::Tensor& grad_narrow,
                         const at::Tensor& dropped) const;
  // Their term of the input's gradient.
  at::Tensor backward_input(const Call& call, const at::Tensor& grad_narrow) const;

  // For a kernel that takes some of the steps itself.
  plan::ParameterId down() const { return down_; }
  plan::ParameterId up(size_t target) const { return targets_.at(target).up; }
  kernels::Dropout mask(const Call& call) const;
  double scale(const Call& call) const { return call.adapters ? scale_ : 0; }

  plan::Cost cost() const { return cost_; }
  int64_t scratch_bytes_per_token() const { return scratch_bytes_; }

 private:
  struct Target {
    plan::ParameterId up;
    int64_t first_column;  // of the GEMM's output
    int64_t width;

    at::Tensor part_of(const at::Tensor& output) const {
      return output.narrow(1, first_column, width);
    }
  };

  LoraAdapters() = default;
  std::vector<at::Tensor> by_target(const at::Tensor& narrow) const {
    return narrow.chunk(std::ssize(targets_), 1);
  }

  plan::ParameterId down_;
  std::vector<Target> targets_;
  double scale_ = 1;
  float dropout_ = 0;
  std::string dropout_name_;
  int64_t outputs_ = 0;  // of the GEMM
  plan::Cost cost_;
  int64_t scratch_bytes_ = 0;
};

// PEFT's trainable tokens: a few rows that are trained in the place of a frozen [vocabulary,
// hidden] matrix's. A base model has never seen the tokens that frame a chat, so their rows are all
// but equal, and no adapter in the layers can make the head tell them apart.
class TokenRows {
 public:
  // Adds a unit for lora.train_tokens' rows of `matrix`. Null if there are none, or if all are
  // trained.
  static std::shared_ptr<TokenRows> add_to(const UnitBuilder& builder, plan::ParameterId matrix);

  // For the embedding, whose `hidden` has a row for each of the batch's tokens.
  void replace_embeddings(const Call& call, const at::Tensor& hidden) const;
  void embeddings_backward(const Call& call, const at::Tensor& grad_output) const;

  // For the head, whose `logits` it has made from `hidden`.
  void replace_logits(const Call& call, const at::Tensor& hidden, const at::Tensor& logits) const;
  // Takes these tokens' columns out of `grad_logits`, which leaves the frozen matrix's part.
  // Returns their part of the gradient of `hidden`.
  at::Tensor logits_backward(const Call& call, const at::Tensor& hidden,
                             const at::Tensor& grad_logits) const;

 private:
  const at::Tensor& ids_on(at::Device device) const;
  // [the batch's tokens, these]: whether they are the same.
  at::Tensor matches(const Call& call) const;

  std::vector<int64_t> ids_;
  plan::ParameterId rows_;
  mutable at::Tensor ids_on_device_;  // made on first use
};

}  // namespace sluice::nn
