#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "src/engine/parameter_store.h"
#include "src/engine/pass.h"

namespace sluice::engine {

// Drives a store by the plan's schedules, for a model whose order of blocks is known beforehand.
// It holds each block's saved activations, and keeps, swaps or drops them as the plan says.
// All of it is collective, unless the weights are gathered.
class ScheduleDriver {
 public:
  enum class Weights : uint8_t { kOwn, kShadow };

  explicit ScheduleDriver(ParameterStore& store) : store_(store) {}

  // Every rank asks for the same number of `sweeps`, which must have room for its micro-batches.
  StepResult step(TrainingPass& pass, int sweeps, StepSettings settings);
  // Forward only.
  void evaluate(Pass& pass, int sweeps, Weights weights = Weights::kOwn);

  // While `work` runs, every unit stays acquired, in the room that activations have left. So
  // evaluate() needs no schedule and no rank outside its group. No step may be taken meanwhile.
  void with_weights_gathered(const std::function<void()>& work);
  bool is_gathered() const { return !gathered_.empty(); }

 private:
  void run_sweeps(Pass& pass, TrainingPass* training, int sweeps, Weights weights);
  void evaluate_gathered(Pass& pass) const;

  ParameterStore& store_;
  std::vector<at::Tensor> gathered_;  // by unit
};

}  // namespace sluice::engine
