#pragma once

#include <cstdint>
#include <vector>

#include "src/model/block.h"

namespace sluice {

enum class Pass : uint8_t {
  kTraining,
  kEvaluation,
  kReference,  // an evaluation of the reference model: its own copy, or LoRA's base
};

// What is being minimized. The engine brings each micro-batch to the last block, the head, and the
// objective runs that.
class Objective {
 public:
  virtual ~Objective() = default;

  // Returns the gradient of the head's input. The gradients of all micro-batches on all ranks are
  // summed, so any denominator must be known beforehand and folded in here.
  virtual at::Tensor differentiate(const BlockCall& call, const at::Tensor& input) = 0;
  virtual void evaluate(const BlockCall& call, const at::Tensor& input) = 0;

  // What this rank has added up, such as its part of the loss. Equally long on all ranks.
  virtual std::vector<double> totals() const = 0;
};

}  // namespace sluice
