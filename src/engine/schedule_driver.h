#pragma once

#include <cstdint>
#include <functional>
#include <optional>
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

  StepResult step(TrainingPass& pass, StepSettings settings);
  // Forward only. Every rank asks for the same number of `sweeps`, and by default those of a step.
  void evaluate(Pass& pass, Weights weights = Weights::kOwn,
                std::optional<int> sweeps = std::nullopt);

  // While `work` runs, every unit stays acquired, in the room that activations have left. So
  // evaluate() needs no schedule and no rank outside its group. No step may be taken meanwhile.
  void with_weights_gathered(const std::function<void()>& work);
  bool is_gathered() const { return !gathered_.empty(); }

 private:
  void evaluate_gathered(Pass& pass) const;

  ParameterStore& store_;
  std::vector<at::Tensor> gathered_;  // by unit
};

}  // namespace sluice::engine
