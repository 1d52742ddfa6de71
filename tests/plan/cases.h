// Random inputs for property tests. A case is a function of its seed, which every failure names.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <vector>

#include "sluice/core/random.h"
#include "src/plan/planner.h"
#include "src/plan/schedule.h"

namespace sluice::plan {

class Dice {
 public:
  explicit Dice(uint64_t seed) : key_(seed) {}

  // Both ends included.
  int between(int low, int high) {
    return low + static_cast<int>(key_.bits(rolls_++) % (high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(1, narrow<int>(choices.size())) - 1];
  }
  // `value` one time in three.
  template <class T>
  std::optional<T> maybe(T value) {
    return one_in(3) ? std::optional(value) : std::nullopt;
  }

 private:
  RandomKey key_;
  uint64_t rolls_ = 0;
};

// Checks `property` on `count` seeds, or SLUICE_TEST_CASES if that is set, until one fails.
void for_all_seeds(int count, const std::function<void(Dice&)>& property);

// An embedding, 0 to 12 layers and a head, tied or not. Some units may be frozen.
ModelLayout random_model(Dice& dice);
// Any that the engine can run, not only those that the planner would choose.
Plan random_plan(Dice& dice, const ModelLayout& model);
// With budgets from far too small for `model` to ample.
Machine random_machine(Dice& dice, const ModelLayout& model);
MemoryConfig random_tiers(Dice& dice);
PlanRequest random_request(Dice& dice);

// Uneven rows, and the sizes that a run's steps are then found to have.
struct Rows {
  Rows(Dice& dice, const ModelLayout& model, int64_t count);

  std::vector<std::vector<int64_t>> steps;  // the tokens in each row of a rank
  StepSizes sizes;
};

// The tokens in each micro-batch of each sweep.
using Sweeps = std::vector<std::vector<int64_t>>;
// A step that the plan has room for. With the same `count`, ranks may have different ones.
Sweeps random_sweeps(Dice& dice, const Plan& plan, int count);
// What the engine runs for that step.
Schedule step_of(const Plan& plan, const Schedules& schedules, const Sweeps& sweeps);
// Two steps, an evaluation and another step, with nothing to keep them apart but their hazards.
Schedule run_of(Dice& dice, const ModelLayout& model, const Plan& plan, int rank);

}  // namespace sluice::plan
