// Objectives that need a whole row's log-probabilities before they know its gradient. They are
// plain arithmetic on the host, and the head runs twice for them. No LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "src/train/batches.h"
#include "src/train/worker.h"

namespace sluice {

struct ScoredRow {
  int64_t index;  // in the global batch
  const Row& row;
  std::span<const float> log_probabilities;  // of each token's target; 0 where it is not trained
  std::span<float> gradient;                 // of the loss by each of those; it starts as zeros
  std::span<double> totals;                  // to add to
};

struct RowObjective {
  std::function<void(const ScoredRow&)> score;
  int64_t totals = 0;      // how many
  double temperature = 1;  // divides the logits

  // All three are collective, and give the totals of all rows.
  StepResult train(Worker& worker, const GlobalBatch& batch, const StepSettings& settings) const;
  std::vector<double> evaluate(Worker& worker, const GlobalBatch& batch) const;
  std::vector<double> evaluate_reference(Worker& worker, const GlobalBatch& batch) const;
};

}  // namespace sluice
