#include "src/objectives/algorithm.h"

#include <cmath>

namespace sluice::objectives {

std::string describe_metrics(const Metrics& metrics, int decimals) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : metrics) {
    if (metrics.size() == 1 || !std::isnan(value))
      parts.push_back(str(name, " ", format_fixed(value, decimals)));
  }
  if (metrics.size() == 1)
    parts.push_back("perplexity " + format_fixed(std::exp(metrics[0].second), 2));
  return join(parts);
}

bool for_each_evaluation_batch(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                               const StopCheck& should_stop,
                               const std::function<void(const std::vector<int64_t>&)>& visit) {
  const data::Sampler in_order = data.evaluation_order();
  for (int64_t i = 0; i < in_order.steps_per_epoch(); ++i) {
    runner.note("evaluating");
    if (should_stop && should_stop()) return false;
    visit(in_order.batch(i));
  }
  return true;
}

}  // namespace sluice::objectives
