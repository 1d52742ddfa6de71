#include "src/objectives/dpo.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/objectives/reference_table.h"
#include "src/objectives/row_objective.h"
#include "src/runtime/first_rank.h"

namespace sluice::objectives {
namespace {

constexpr std::array kPairMetrics{"loss", "margin", "accuracy", "chosen_reward", "rejected_reward"};

double log_sigmoid(double x) { return std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x))); }
double sigmoid(double x) { return std::exp(log_sigmoid(x)); }

// The chosen or the rejected segment of a pair.
struct Side {
  Side(const ScoredRow& pair, size_t which) {
    const size_t first = which == 0 ? 0 : pair.row.segment_lengths[0];
    const size_t count = pair.row.segment_lengths.at(which);
    const auto values = pair.log_probabilities.subspan(first, count);
    const auto targets = std::span(pair.row.targets).subspan(first, count);
    log_probability = std::accumulate(values.begin(), values.end(), 0.0);
    trained = static_cast<double>(count - std::ranges::count(targets, kUntrained));
    gradient = pair.gradient.subspan(first, count);
  }

  double log_probability;
  double trained;  // tokens
  std::span<float> gradient;
};

struct PairLoss {
  double value;
  double slope;
};

// `gap` is how much more the chosen side has gained on the reference than the rejected one.
PairLoss pair_loss(const ObjectiveConfig& config, double gap) {
  const double beta = config.beta();
  if (config.loss == PreferenceLoss::kIpo) {
    const double miss = gap - (0.5 / beta);
    return {miss * miss, 2 * miss};
  }
  const double doubt = config.label_smoothing;
  return {-((1 - doubt) * log_sigmoid(beta * gap)) - (doubt * log_sigmoid(-beta * gap)),
          beta * (doubt - sigmoid(-beta * gap))};
}

void score_pair(const ObjectiveConfig& config, std::span<const double> reference, int64_t pairs,
                const ScoredRow& pair) {
  const Side chosen(pair, 0);
  const Side rejected(pair, 1);
  const double chosen_gain = chosen.log_probability - reference[2 * pair.index];
  const double rejected_gain = rejected.log_probability - reference[(2 * pair.index) + 1];
  const bool by_token = config.loss == PreferenceLoss::kIpo;
  const double chosen_weight = by_token ? 1 / chosen.trained : 1;
  const double rejected_weight = by_token ? 1 / rejected.trained : 1;

  const auto [loss, slope] =
      pair_loss(config, (chosen_weight * chosen_gain) - (rejected_weight * rejected_gain));
  const double mean_slope = slope / static_cast<double>(pairs);
  std::ranges::fill(chosen.gradient, static_cast<float>(mean_slope * chosen_weight));
  std::ranges::fill(rejected.gradient, static_cast<float>(-mean_slope * rejected_weight));

  const double margin = config.beta() * (chosen_gain - rejected_gain);
  const std::array<double, kPairMetrics.size()> metrics{loss, margin, margin > 0 ? 1.0 : 0.0,
                                                        config.beta() * chosen_gain,
                                                        config.beta() * rejected_gain};
  std::ranges::transform(metrics, pair.totals, pair.totals.begin(), std::plus<>());
}

class Dpo final : public Algorithm {
 public:
  Dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
      const ObjectiveConfig& config)
      : runner_(runner), data_(data), config_(config) {}

  // A reference that never moves is asked about every pair now, and needs no memory of its own.
  void prepare(const ResumeContext& context) override {
    if (config_.mixup_alpha > 0) return;
    const std::vector<Gap> gaps = open_tables(context);
    if (gaps.empty()) return;
    log::info("Computing the reference's log-probabilities for ", format_count(std::ssize(gaps)),
              " batch(es), once");
    const bool has_moved = context.checkpoint && !runner_.model().options.lora.enabled;
    if (has_moved) runner_.load_initial();
    fill(gaps, context);
    if (has_moved) runner_.load_weights(context.checkpoint);
  }

  Outcome step(const StepInput& input) override {
    const std::vector<int64_t> rows = data_.sampler.batch(input.batch);
    runtime::GlobalBatch batch = runner_.read(*data_.corpus.train, rows);
    runner_.read_ahead(*data_.corpus.train, data_.sampler.batch(input.batch + 1));
    const engine::StepResult result = objective(train_ ? train_->at(rows) : ask_reference(batch))
                                          .train(runner_, batch, {input.lr, input.dropout});
    Metrics metrics = means(result.totals, batch.rows);
    return {std::move(batch), result, std::move(metrics)};
  }

  std::optional<Metrics> evaluate(const StopCheck& should_stop) override {
    std::vector<double> totals(kPairMetrics.size());
    const auto add = [&](const std::vector<int64_t>& rows) {
      const runtime::GlobalBatch batch = runner_.read(*data_.corpus.eval, rows);
      const std::vector<double> more =
          objective(eval_ ? eval_->at(rows) : ask_reference(batch)).evaluate(runner_, batch);
      std::ranges::transform(totals, more, totals.begin(), std::plus<>());
    };
    if (!for_each_evaluation_batch(runner_, data_, should_stop, add)) return std::nullopt;
    return means(totals, data_.corpus.eval->counts().rows);
  }

 private:
  // A batch that a table lacks. It is computed as it will be used, which gives the same bits.
  struct Gap {
    ReferenceTable* table;
    const data::Dataset* pairs;
    std::vector<int64_t> rows;
  };

  static Metrics means(const std::vector<double>& totals, int64_t pairs) {
    Metrics metrics;
    for (size_t i = 0; i < totals.size(); ++i) {
      metrics.emplace_back(kPairMetrics.at(i), totals[i] / static_cast<double>(pairs));
    }
    return metrics;
  }

  RowObjective objective(std::vector<double> reference) const {
    const auto score = [this, reference = std::move(reference)](const ScoredRow& pair) {
      score_pair(config_, reference, std::ssize(reference) / 2, pair);
    };
    return {score, kPairMetrics.size()};
  }

  std::vector<double> ask_reference(const runtime::GlobalBatch& batch) const {
    const auto note = [](const ScoredRow& pair) {
      for (const size_t side : {0, 1})
        pair.totals[(2 * pair.index) + side] = Side(pair, side).log_probability;
    };
    return RowObjective{note, 2 * batch.rows}.evaluate_reference(runner_, batch);
  }

  std::vector<Gap> open_tables(const ResumeContext& context) {
    const int64_t batches = context.batches;
    std::vector<Gap> gaps;
    const auto need = [&](ReferenceTable& table, const data::Dataset& pairs,
                          std::vector<int64_t> rows) {
      if (!table.has(rows)) gaps.push_back({&table, &pairs, std::move(rows)});
    };
    const data::Corpus& corpus = data_.corpus;
    if (batches > 0) train_.emplace(runner_, *corpus.train, context.output);
    for (int64_t i = 0; i < std::min(batches, data_.sampler.steps_per_epoch()); ++i) {
      need(*train_, *corpus.train, data_.sampler.batch(i));
    }
    if (!corpus.eval) return gaps;
    eval_.emplace(runner_, *corpus.eval, context.output);
    for_each_evaluation_batch(runner_, data_, nullptr,
                              [&](const auto& rows) { need(*eval_, *corpus.eval, rows); });
    return gaps;
  }

  void fill(const std::vector<Gap>& gaps, const ResumeContext& context) {
    constexpr double kSecondsBetweenSaves = 60;
    double saved = seconds_now();
    for (size_t done = 0; done < gaps.size();) {
      runner_.note("computing the reference's log-probabilities");
      const auto& [table, pairs, rows] = gaps[done++];
      table->set(rows, ask_reference(runner_.read(*pairs, rows)));
      const bool stops = context.should_stop && context.should_stop();
      const bool ends_table = stops || done == gaps.size() || gaps[done].table != table;
      runtime::on_first_rank(runner_.world(), [&] {
        const bool overdue = seconds_now() - saved > kSecondsBetweenSaves;
        if (overdue) log::info("  ", format_count(narrow<int64_t>(done)), " done");
        if (overdue) saved = seconds_now();
        if (context.may_write && (overdue || ends_table)) gaps[done - 1].table->save();
      });
      if (stops) return;
    }
  }

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  std::optional<ReferenceTable> train_;  // both are absent if the reference is mixed
  std::optional<ReferenceTable> eval_;
};

}  // namespace

std::unique_ptr<Algorithm> make_dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config) {
  return std::make_unique<Dpo>(runner, data, config);
}

}  // namespace sluice::objectives
