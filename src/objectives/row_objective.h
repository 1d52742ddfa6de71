// Objectives that are functions of a row's log-probabilities. They are plain arithmetic on the
// host.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <vector>

#include "src/runtime/model_runner.h"

namespace sluice::objectives {

struct ScoredRow {
  int64_t index;  // in the global batch
  const data::Row& row;
  std::span<const float> log_probabilities;  // of each token's target; 0 where it is not trained
  std::span<float> gradient;                 // of the loss by each of those; it starts as zeros
  std::span<double> totals;                  // to add to

  void add(std::initializer_list<double> values) const;  // to the first of `totals`
};

struct RowObjective {
  std::function<void(const ScoredRow&)> score;
  int64_t totals = 0;      // how many
  double temperature = 1;  // divides the logits
  // Whether the gradient is the same for any log-probabilities. Then the head runs once in a step,
  // and not twice. A row is first scored with zeros, for its gradient alone.
  bool is_linear = false;

  // All three are collective, and give the totals of all rows.
  engine::StepResult train(runtime::ModelRunner& runner, const runtime::GlobalBatch& batch,
                           const runtime::ModelRunner::Step& settings) const;
  std::vector<double> evaluate(runtime::ModelRunner& runner,
                               const runtime::GlobalBatch& batch) const;
  std::vector<double> evaluate_reference(runtime::ModelRunner& runner,
                                         const runtime::GlobalBatch& batch) const;
};

}  // namespace sluice::objectives
