#pragma once

#include <memory>
#include <string>

#include "src/model/mlp.h"
#include "src/model/self_attention.h"

namespace sluice {

// A pre-norm decoder layer, for every family:
//
//   residual = input + dropout(output(attention(norm(input))))
//   result   = residual + dropout(down(activation(up(norm(residual)))))
class TransformerLayer final : public Block {
 public:
  // Adds the layer's parameters to the builder's unit, and the block to its layout.
  TransformerLayer(const UnitBuilder& builder, const ModelOptions& options,
                   const Architecture::Layer& layer, std::shared_ptr<RopeTable> rope);

  at::Tensor forward(const BlockCall& call, const at::Tensor& input, Stash& stash) override;
  void recompute(const BlockCall& call, Stash& stash) override;
  at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output, Stash& stash) override;

 private:
  struct Widths;
  BlockLayout describe(const UnitBuilder& builder, const ModelOptions& options,
                       int64_t window) const;
  void describe_temporaries(const Widths& bytes, const ModelOptions& options,
                            BlockLayout& block) const;
  kernels::Dropout dropout(const BlockCall& call, const char* branch) const;
  // The gradient of a branch before its dropout, from that of the sum it was added to.
  at::Tensor undo_dropout(const BlockCall& call, const char* branch,
                          const at::Tensor& grad_sum) const;
  at::Tensor mlp_forward(const BlockCall& call, Stash& stash) const;
  at::Tensor mlp_backward(const BlockCall& call, const at::Tensor& grad_branch, Stash& stash) const;

  std::string prefix_;
  float dropout_;
  Normalization attention_norm_;
  SelfAttention attention_;
  Linear output_;
  Normalization mlp_norm_;
  Mlp mlp_;
};

}  // namespace sluice
