#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace sluice::train {

// Which step has done best on data.eval. A resumed run reads its evaluations from metrics.jsonl, so
// none of this is in a checkpoint.
class BestStep {
 public:
  // Returns whether it is the best so far, which is the one with the highest score.
  bool add(int64_t step, double score) {
    ++evaluations_since_;
    if (std::isnan(score) || score <= score_) return false;
    score_ = score;
    steps_.insert(steps_.begin(), step);
    evaluations_since_ = 0;
    return true;
  }

  std::optional<int64_t> step() const {
    return steps_.empty() ? std::nullopt : std::optional(steps_[0]);
  }
  // Those that were the best in their time, the best of all first.
  const std::vector<int64_t>& steps() const { return steps_; }
  int64_t evaluations_since() const { return evaluations_since_; }

 private:
  double score_ = -std::numeric_limits<double>::infinity();
  std::vector<int64_t> steps_;
  int64_t evaluations_since_ = 0;
};

}  // namespace sluice::train
