#pragma once

#include <vector>

#include "src/engine/executor.h"
#include "src/engine/objective.h"

namespace sluice {

// Every unit's weights, whole on the device. A forward pass then needs no schedule, no collective
// and no other rank. They are LibTorch's tensors, so they take the room that activations have left.
class GatheredWeights {
 public:
  // Collective, within a ComputeScope.
  GatheredWeights(Network& model, const Plan& plan, const Storage& storage, Executor& executor,
                  at::Device device);

  void evaluate(const MicroBatch& batch, Objective& objective) const;

 private:
  Network& model_;
  std::vector<at::Tensor> owned_;
  std::vector<Buffer> weights_;  // by unit
};

}  // namespace sluice
