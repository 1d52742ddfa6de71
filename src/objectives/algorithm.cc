#include "src/objectives/algorithm.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/progress.h"

namespace sluice::objectives {

double Measure::in(const Metrics& metrics) const {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  check(found != metrics.end(), "an evaluation has no ", name);
  return found->second;
}

std::string Evaluation::describe(int decimals) const {
  std::string text = describe_metrics(metrics, decimals);
  for (const auto& [name, value] : by_source)
    text += str("\n  ", name, ": ", measure.name, " ", format_fixed(value, decimals));
  return text;
}

std::string describe_metrics(const Metrics& metrics, int decimals) {
  const bool is_of_tokens = metrics.back().first == "token_accuracy";
  std::vector<std::string> parts;
  for (const auto& [name, value] : metrics) {
    if (is_of_tokens || !std::isnan(value))
      parts.push_back(str(name, " ", format_fixed(value, decimals)));
  }
  if (is_of_tokens)
    parts.insert(parts.begin() + 1, "perplexity " + format_fixed(std::exp(metrics[0].second), 2));
  return join(parts);
}

bool for_each_evaluation_batch(
    runtime::ModelRunner& runner, const runtime::TrainingData& data, const StopCheck& should_stop,
    const std::function<void(const runtime::TrainingData::EvaluationBatch&)>& visit) {
  const auto batches = data.evaluation_batches();
  const log::LiveText live;
  for (size_t i = 0; i < batches.size(); ++i) {
    runner.note("evaluating");
    live.show(str("Evaluating: batch ", i + 1, " of ", batches.size()));
    if (should_stop && should_stop()) return false;
    visit(batches[i]);
  }
  return true;
}

std::optional<Evaluation> evaluate_by_sums(
    runtime::ModelRunner& runner, const runtime::TrainingData& data, const StopCheck& should_stop,
    const std::function<std::vector<double>(const std::vector<int64_t>& rows)>& sums_of,
    const std::function<Metrics(const std::vector<double>& sums)>& metrics_of) {
  std::vector<double> all;
  std::map<size_t, std::vector<double>> by_source;
  const auto add = [&](const runtime::TrainingData::EvaluationBatch& batch) {
    const std::vector<double> more = sums_of(batch.rows);
    for (std::vector<double>* sums : {&all, &by_source[batch.source]}) {
      sums->resize(more.size());
      std::ranges::transform(*sums, more, sums->begin(), std::plus<>());
    }
  };
  if (!for_each_evaluation_batch(runner, data, should_stop, add)) return std::nullopt;
  Evaluation evaluation{metrics_of(all)};
  if (data.corpus.eval_names.empty()) return evaluation;
  for (const auto& [source, sums] : by_source) {
    evaluation.by_source.emplace_back(data.corpus.eval_names[source],
                                      evaluation.measure.in(metrics_of(sums)));
  }
  return evaluation;
}

}  // namespace sluice::objectives
