// All that the engine knows of a model: a chain of blocks that some micro-batches go through. What
// is in those, and what the blocks compute, is the pass's own business.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include "src/kernels/expand.h"
#include "src/kernels/tensor.h"
#include "src/plan/layout.h"

namespace sluice::engine {

// The parameters of the units that a block uses, whole and on the device.
struct WholeUnits {
  const plan::ModelLayout& layout;
  at::Device device;
  // By unit. Only the block's own are valid, and gradients only in backward.
  std::span<const Buffer> weights;
  std::span<const Buffer> gradients;
  bool has_all_parts = false;  // else a unit of several has only this rank's

  WholeUnits units() const { return *this; }  // of a call that has more
  // A packed one is expanded anew each time.
  at::Tensor weight(plan::ParameterId id) const {
    const plan::UnitFormat& format = layout.units[id.unit].format;
    if (!format.packing) return view(weights, id);
    const std::vector<int64_t> shape = shape_of(id);
    return kernels::expand(
        *format.packing,
        weights[id.unit].slice(format.stored_elements(layout.at(id).offset),
                               format.stored_elements(c10::multiply_integers(shape))),
        shape, format.weights, device);
  }
  // fp32, to be added to. Only a trained parameter has one.
  at::Tensor gradient(plan::ParameterId id) const { return view(gradients, id); }

  at::Tensor view(std::span<const Buffer> units, plan::ParameterId id) const {
    const std::vector<int64_t> shape = shape_of(id);
    return kernels::tensor_over(
        units[id.unit].slice(layout.at(id).offset, c10::multiply_integers(shape)), shape, device);
  }
  std::vector<int64_t> shape_of(plan::ParameterId id) const {
    std::vector<int64_t> shape = layout.at(id).shape;
    if (const int parts = layout.units[id.unit].parts; parts > 1 && !has_all_parts)
      shape[0] /= parts;
    return shape;
  }
};

struct BlockCall : WholeUnits {
  int index;  // of the block
  int64_t micro_batch;
};

// The tensors of each entry of BlockLayout::saved, contiguous or undefined. An entry that has been
// dropped is empty.
using SavedTensors = std::vector<at::Tensor>;
using SavedActivations = std::vector<SavedTensors>;

class Pass {
 public:
  virtual ~Pass() = default;

  // The size of each of this rank's, in what the layout counts as tokens. There may be none.
  virtual std::vector<int64_t> micro_batch_sizes() const = 0;

  // Runs any block but the last, and fills `saved`, which comes with its entries empty. The first
  // block has no `input`.
  virtual at::Tensor forward(const BlockCall& call, const at::Tensor& input,
                             SavedActivations& saved) = 0;
  // Runs the last block. In training it returns the gradient of `input`. The gradients of all
  // micro-batches on all ranks are summed, so any denominator must be known beforehand.
  virtual at::Tensor finish(const BlockCall& call, const at::Tensor& input) = 0;
};

class TrainingPass : public Pass {
 public:
  // Fills the empty entries again, with the bits they had.
  virtual void recompute(const BlockCall& call, SavedActivations& saved) = 0;
  // Takes all entries, and may drop each as it is done with it. It may overwrite `grad_output`.
  // Returns the gradient of the input.
  virtual at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output,
                              SavedActivations& saved) = 0;
};

}  // namespace sluice::engine
