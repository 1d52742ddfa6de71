#pragma once

#include <span>
#include <utility>
#include <vector>

#include "src/engine/objective.h"
#include "src/engine/storage.h"
#include "src/model/block.h"
#include "src/plan/schedule.h"

namespace sluice {

// The tensors of one sweep, and the operations on the compute queue that make and use them.
// Micro-batches beyond those given are skipped, so a rank with few rows runs the same schedule.
class Activations {
 public:
  struct Swap {
    Extent tensor;
    Extent slot;
  };

  Activations(Network& model, const Plan& plan, const Storage& storage,
              std::span<const MicroBatch> batches, Objective& objective, Pass pass,
              WeightScales* scales);

  // kForward, kLoss, kRecompute, kBackward, kDrop or kReserve.
  void run(const Operation& operation);
  // The copies that make up a kSwapOut or a kSwapIn.
  std::vector<Swap> swaps(const Operation& operation);

 private:
  struct Absent {
    at::Tensor* tensor;
    std::vector<int64_t> shape;
    at::TensorOptions options;
  };
  struct Held {
    Stash stash;
    std::vector<Absent> swapped_out;
  };

  Held& held(const Operation& operation) { return held_[operation.block][operation.micro_batch]; }
  void run_block(const Operation& operation);
  std::vector<at::Tensor*> tensors_with(StashPolicy policy, const Operation& operation);

  Network& model_;
  const Plan& plan_;
  const Storage& storage_;
  std::span<const MicroBatch> batches_;
  Objective& objective_;
  Pass pass_;
  WeightScales* scales_;

  std::vector<at::Tensor> flowing_;      // by micro-batch: the hidden state, and later its gradient
  std::vector<std::vector<Held>> held_;  // by block and micro-batch
  std::vector<Buffer> weights_;          // by unit
  std::vector<Buffer> gradients_;
};

}  // namespace sluice
