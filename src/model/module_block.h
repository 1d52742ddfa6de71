#pragma once

#include <cstdint>
#include <vector>

#include "src/model/block.h"
#include "src/model/stage_call.h"

namespace sluice {

// The part of a rank's `rows` that the call is for. To the engine each is a row of one token.
at::Tensor rows_of(const BlockCall& call, const at::Tensor& rows);

// Floating-point numbers take the model's precision; indices stay as they are.
at::Tensor for_compute(const at::Tensor& tensor, at::Device device, DType precision);

// A stage as a block. It stashes only its input, and its backward runs it again under autograd,
// with the same random numbers. Between calls its parameters are empty.
class ModuleBlock final : public Block {
 public:
  // Where one of the stage's parameters lives.
  struct ParameterRef {
    ParameterId id;
    std::vector<int64_t> shape;  // a layout has no scalars
  };

  // Adds the block to `layout`, with the sizes of a `trial` on `example`. The first block takes
  // its input from `rank_inputs`, which must outlive it.
  ModuleBlock(ModelLayout& layout, Stage stage, std::vector<ParameterRef> homes,
              const at::Tensor& example, const StageTrial& trial, const at::Tensor& rank_inputs);

  at::Tensor forward(const BlockCall& call, const at::Tensor& input, Stash& stash) override;
  at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output, Stash& stash) override;

 private:
  std::vector<at::Tensor> weights(const BlockCall& call) const;
  at::Tensor first_input(const BlockCall& call) const;
  uint64_t seed(const BlockCall& call) const;

  Stage stage_;
  std::vector<ParameterRef> homes_;
  const at::Tensor& rank_inputs_;
  int64_t output_bytes_per_row_;
};

}  // namespace sluice
