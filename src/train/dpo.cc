#include "src/train/dpo.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/train/reference_table.h"
#include "src/train/row_objective.h"

namespace sluice {
namespace {

constexpr std::array kPairFigures{"loss", "margin", "accuracy", "chosen_reward", "rejected_reward"};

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
  const std::array<double, kPairFigures.size()> figures{loss, margin, margin > 0 ? 1.0 : 0.0,
                                                        config.beta() * chosen_gain,
                                                        config.beta() * rejected_gain};
  std::ranges::transform(figures, pair.totals, pair.totals.begin(), std::plus<>());
}

class Dpo final : public Algorithm {
 public:
  explicit Dpo(Worker& worker)
      : worker_(worker), ready_(worker.ready), config_(ready_.config.objective) {}

  // A reference that never moves is asked about every pair now, and needs no memory of its own.
  void prepare(const ResumeContext& outlook) override {
    if (config_.mixup_alpha > 0) return;
    worker_.identify_base();
    const std::vector<Gap> gaps = open_tables(outlook.batches);
    if (gaps.empty()) return;
    log::info("Computing the reference's log-probabilities for ", format_count(std::ssize(gaps)),
              " batch(es), once");
    const bool has_moved = outlook.checkpoint && !ready_.adapter;
    if (has_moved) worker_.load(nullptr, Worker::Parts::kWeights);
    fill(gaps, outlook);
    if (has_moved) worker_.load(outlook.checkpoint, Worker::Parts::kWeights);
  }

  Outcome step(const StepInput& turn) override {
    const std::vector<int64_t> rows = ready_.sampler->batch(turn.batch);
    GlobalBatch batch = read(*ready_.corpus.train, rows);
    const StepResult result = objective(train_ ? train_->at(rows) : ask_reference(batch))
                                  .train(worker_, batch, {turn.lr, turn.dropout});
    Metrics figures = means(result.totals, batch.rows);
    return {std::move(batch), result, std::move(figures)};
  }

  std::optional<Metrics> evaluate(const StopCheck& should_stop) override {
    std::vector<double> totals(kPairFigures.size());
    const auto add = [&](const std::vector<int64_t>& rows) {
      const GlobalBatch batch = read(*ready_.corpus.eval, rows);
      const std::vector<double> more =
          objective(eval_ ? eval_->at(rows) : ask_reference(batch)).evaluate(worker_, batch);
      std::ranges::transform(totals, more, totals.begin(), std::plus<>());
    };
    if (!for_each_evaluation_batch(worker_, should_stop, add)) return std::nullopt;
    return means(totals, ready_.corpus.eval->counts().rows);
  }

 private:
  // A batch that a table lacks. It is computed as it will be used, which gives the same bits.
  struct Gap {
    ReferenceTable* table;
    const Dataset* pairs;
    std::vector<int64_t> rows;
  };

  static Metrics means(const std::vector<double>& totals, int64_t pairs) {
    Metrics figures;
    for (size_t i = 0; i < totals.size(); ++i) {
      figures.emplace_back(kPairFigures.at(i), totals[i] / static_cast<double>(pairs));
    }
    return figures;
  }

  GlobalBatch read(const Dataset& pairs, const std::vector<int64_t>& rows) const {
    return GlobalBatch::read(pairs, rows, ready_.layout(), ready_.world);
  }

  RowObjective objective(std::vector<double> reference) const {
    const auto score = [this, reference = std::move(reference)](const ScoredRow& pair) {
      score_pair(config_, reference, std::ssize(reference) / 2, pair);
    };
    return {score, kPairFigures.size()};
  }

  std::vector<double> ask_reference(const GlobalBatch& batch) const {
    const auto note = [](const ScoredRow& pair) {
      for (const size_t side : {0, 1})
        pair.totals[(2 * pair.index) + side] = Side(pair, side).log_probability;
    };
    return RowObjective{note, 2 * batch.rows}.evaluate_reference(worker_, batch);
  }

  std::vector<Gap> open_tables(int64_t batches) {
    std::vector<Gap> gaps;
    const auto need = [&](ReferenceTable& table, const Dataset& pairs, std::vector<int64_t> rows) {
      if (!table.has(rows)) gaps.push_back({&table, &pairs, std::move(rows)});
    };
    const Corpus& corpus = ready_.corpus;
    if (batches > 0) train_.emplace(ready_, *corpus.train);
    for (int64_t i = 0; i < std::min(batches, ready_.sampler->steps_per_epoch()); ++i) {
      need(*train_, *corpus.train, ready_.sampler->batch(i));
    }
    if (!corpus.eval) return gaps;
    eval_.emplace(ready_, *corpus.eval);
    for_each_evaluation_batch(worker_, nullptr,
                              [&](const auto& rows) { need(*eval_, *corpus.eval, rows); });
    return gaps;
  }

  void fill(const std::vector<Gap>& gaps, const ResumeContext& outlook) {
    constexpr double kSecondsBetweenSaves = 60;
    double saved = seconds_now();
    for (size_t done = 0; done < gaps.size();) {
      worker_.note("computing the reference's log-probabilities");
      const auto& [table, pairs, rows] = gaps[done++];
      table->set(rows, ask_reference(read(*pairs, rows)));
      const bool stops = outlook.should_stop && outlook.should_stop();
      const bool ends_table = stops || done == gaps.size() || gaps[done].table != table;
      worker_.on_first_rank([&] {
        const bool overdue = seconds_now() - saved > kSecondsBetweenSaves;
        if (overdue) log::info("  ", format_count(narrow<int64_t>(done)), " done");
        if (overdue) saved = seconds_now();
        if (outlook.may_write && (overdue || ends_table)) gaps[done - 1].table->save();
      });
      if (stops) return;
    }
  }

  Worker& worker_;
  const Preparation& ready_;
  const ObjectiveConfig& config_;
  std::optional<ReferenceTable> train_;  // both are absent if the reference is mixed
  std::optional<ReferenceTable> eval_;
};

}  // namespace

std::unique_ptr<Algorithm> make_dpo(Worker& worker) { return std::make_unique<Dpo>(worker); }

}  // namespace sluice
