// One stage of a model. A block knows nothing of sharding: it is handed whole weights, and says in
// its BlockLayout what it needs.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "src/model/micro_batch.h"
#include "src/plan/layout.h"

namespace sluice {

// The fp8 scales of the weights that have been rounded before. They are stale after an update.
struct WeightScales {
  std::map<ParameterId, at::Tensor> known;
};

// What a block works with during one call.
struct BlockCall {
  const ModelLayout& layout;
  const MicroBatch& batch;
  // By unit. Only the block's own are valid, and gradients only in backward.
  std::span<const Buffer> weights;
  std::span<const Buffer> gradients;
  bool adapters = true;            // else LoRA's are left out
  WeightScales* scales = nullptr;  // without them, each use of a weight finds its scale again

  BlockCall on(const MicroBatch& other) const {
    return {layout, other, weights, gradients, adapters, scales};
  }
  // Generation has too few tokens at a time to pay for rounding the weights.
  bool in_fp8() const { return layout.fp8 && batch.cache == nullptr; }
  at::Tensor weight(ParameterId id) const;
  at::Tensor gradient(ParameterId id) const;  // fp32; blocks add to it. Only if it is trained.
};

// The tensors of each entry of BlockLayout::stash, contiguous or undefined. An entry that has been
// dropped is empty.
using Stash = std::vector<std::vector<at::Tensor>>;

class Block {
 public:
  virtual ~Block() = default;

  // Fills `stash`, which comes with its entries empty. The first block has no `input`.
  virtual at::Tensor forward(const BlockCall& call, const at::Tensor& input, Stash& stash) = 0;

  // Fills the empty entries again, with the bits they had.
  virtual void recompute(const BlockCall& /*call*/, Stash& /*stash*/) {}

  // Takes a full stash, and may drop entries as it is done with them. It may overwrite
  // `grad_output`. Returns the gradient of the input.
  virtual at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output,
                              Stash& stash) = 0;
};

// What the engine runs: a model without its weights. The last block is an objective's to run.
struct Network {
  ModelLayout layout;
  std::vector<std::unique_ptr<Block>> body;  // every block of the layout but the last
};

}  // namespace sluice
