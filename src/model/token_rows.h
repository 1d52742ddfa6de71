#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "src/model/block.h"
#include "src/model/unit_builder.h"

namespace sluice {

// PEFT's trainable tokens: a few rows that are trained in the place of a frozen [vocabulary,
// hidden] matrix's. A base model has never seen the tokens that frame a chat, so their rows are all
// but equal, and no adapter in the layers can make the head tell them apart.
class TokenRows {
 public:
  // Adds a unit for lora.train_tokens' rows of `matrix`. Null if there are none.
  static std::shared_ptr<TokenRows> add_to(const UnitBuilder& builder, ParameterId matrix);

  int unit() const { return rows_.unit; }

  // For the embedding, whose `hidden` has a row for each of the batch's tokens.
  void replace_embeddings(const BlockCall& call, const at::Tensor& hidden) const;
  void embeddings_backward(const BlockCall& call, const at::Tensor& grad_output) const;

  // For the head, whose `logits` it has made from `hidden`.
  void replace_logits(const BlockCall& call, const at::Tensor& hidden,
                      const at::Tensor& logits) const;
  // Takes these tokens' columns out of `grad_logits`, which leaves the frozen matrix's part.
  // Returns their part of the gradient of `hidden`.
  at::Tensor logits_backward(const BlockCall& call, const at::Tensor& hidden,
                             const at::Tensor& grad_logits) const;

 private:
  const at::Tensor& ids_on(at::Device device) const;
  // [the batch's tokens, these]: whether they are the same.
  at::Tensor matches(const BlockCall& call) const;

  std::vector<int64_t> ids_;
  ParameterId rows_;
  mutable at::Tensor ids_on_device_;  // made on first use
};

}  // namespace sluice
