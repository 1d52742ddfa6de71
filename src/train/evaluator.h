#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "src/generate/generator.h"
#include "src/train/best.h"
#include "src/train/metrics.h"
#include "src/train/setup.h"

namespace sluice::train {

// When a run evaluates and samples, and what that says of its best step. Collective.
class Evaluator {
 public:
  Evaluator(const Setup& setup, runtime::ModelRunner& runner, objectives::Algorithm& algorithm);

  // Takes up the earlier jobs' evaluations of the same rows. Only the first rank has a `log`.
  void resume(const MetricsLog* log);

  bool is_due(int64_t step) const;
  // It logs all or nothing, since the log tells a resumed run whether it has been done. `accept`
  // may refuse the metrics before that. Returns whether the step is the best so far.
  bool evaluate(int64_t step, MetricsLog* log, const objectives::StopCheck& should_stop,
                const std::function<void(const objectives::Metrics&)>& accept);

  const BestStep& best() const { return best_; }
  bool is_out_of_patience() const;
  // Whether the run must find a best step, and has yet to see how it does on these rows.
  bool lacks_baseline() const;

 private:
  void prepare_samples();

  const Setup& setup_;
  runtime::ModelRunner& runner_;
  objectives::Algorithm& algorithm_;
  std::string data_checksum_;
  BestStep best_;
  std::vector<generate::Tokens> prompts_;
  std::optional<generate::Generator> generator_;
};

}  // namespace sluice::train
