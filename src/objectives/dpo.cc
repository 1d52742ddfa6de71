#include "src/objectives/dpo.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "src/objectives/losses.h"
#include "src/objectives/reference.h"
#include "src/objectives/row_objective.h"

namespace sluice::objectives {
namespace {

constexpr std::array kPairMetrics{"loss", "margin", "accuracy", "chosen_reward", "rejected_reward"};
// After those come ORPO's sum of the next token's losses, and their count.
constexpr size_t kLanguageLoss = kPairMetrics.size();
constexpr int64_t kPairTotals = kLanguageLoss + 2;

// The chosen or the rejected answer of a pair: the tokens that `given`, the data's row, trains.
class Side {
 public:
  Side(const ScoredRow& pair, const data::Row& given, size_t which) : pair_(pair) {
    const int64_t first = which == 0 ? 0 : given.segment_lengths[0];
    for (int64_t i = first; i < first + given.segment_lengths.at(which); ++i) {
      if (given.targets[i] != kUntrained) places_.push_back(i);
    }
  }

  Answer answer(double reference = 0) const {
    double sum = 0;
    for (const int64_t place : places_) sum += pair_.log_probabilities[place];
    return {sum, static_cast<double>(places_.size()), reference};
  }

  void add_to_gradient(double slope) const {
    for (const int64_t place : places_) pair_.gradient[place] += static_cast<float>(slope);
  }

 private:
  const ScoredRow& pair_;
  std::vector<int64_t> places_;
};

// As in TRL, ORPO's language loss covers the chosen chat's prompt too. An image's tokens are no
// language, so a chat with one keeps its own targets.
data::Row with_prompt_trained(data::Row pair) {
  if (pair.attachments.empty())
    std::copy_n(pair.tokens.begin() + 1, pair.segment_lengths[0] - 1, pair.targets.begin());
  return pair;
}

double trained_in_chosen(const data::Row& pair) {
  const auto targets = std::span(pair.targets).first(pair.segment_lengths[0]);
  return static_cast<double>(std::ssize(targets) - std::ranges::count(targets, kUntrained));
}

class Dpo final : public Algorithm {
 public:
  Dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
      const ObjectiveConfig& config)
      : runner_(runner),
        data_(data),
        config_(config),
        reference_(runner, data, config, std::bind_front(&Dpo::ask_reference, this)) {}

  void prepare(const ResumeContext& context) override { reference_.prepare(context); }

  Outcome step(const StepInput& input) override {
    const data::Dataset& pairs = *data_.corpus.train;
    const std::vector<int64_t> rows = data_.sampler.batch(input.batch);
    runtime::GlobalBatch batch = read(pairs, rows);
    runner_.read_ahead(pairs, data_.sampler.batch(input.batch + 1));
    const engine::StepResult result =
        objective(pairs, rows).train(runner_, batch, {input.lr, input.dropout});
    Metrics metrics = means(result.totals, batch.rows);
    return {std::move(batch), result, std::move(metrics)};
  }

  std::optional<Evaluation> evaluate(const StopCheck& should_stop) override {
    const data::Dataset& pairs = *data_.corpus.eval;
    const auto sums_of = [&](const std::vector<int64_t>& rows) {
      std::vector<double> sums = objective(pairs, rows).evaluate(runner_, read(pairs, rows));
      sums.push_back(static_cast<double>(rows.size()));
      return sums;
    };
    return evaluate_by_sums(runner_, data_, should_stop, sums_of, [&](const auto& sums) {
      return means(sums, static_cast<int64_t>(sums.back()));
    });
  }

 private:
  bool is_orpo() const { return config_.loss() == Loss::kOrpo; }

  runtime::GlobalBatch read(const data::Dataset& pairs, const std::vector<int64_t>& rows) const {
    if (!is_orpo()) return runner_.read(pairs, rows);
    const auto make = [&](int64_t row) { return with_prompt_trained(pairs.row(row)); };
    return runner_.read(data::DerivedRows(pairs, make), rows);
  }

  RowObjective objective(const data::Dataset& pairs, const std::vector<int64_t>& rows) const {
    double language_tokens = 0;
    for (size_t i = 0; is_orpo() && i < rows.size(); ++i)
      language_tokens += trained_in_chosen(with_prompt_trained(pairs.row(rows[i])));
    const auto score = [this, &pairs, &rows, language_tokens,
                        reference = reference_.of(pairs, rows)](const ScoredRow& pair) {
      score_pair(pair, pairs.row(rows[pair.index]), std::span(reference).subspan(2 * pair.index),
                 static_cast<double>(rows.size()));
      if (is_orpo()) score_language(pair, language_tokens);
    };
    return {score, kPairTotals};
  }

  void score_pair(const ScoredRow& pair, const data::Row& given, std::span<const double> reference,
                  double pairs) const {
    const std::array sides{Side(pair, given, 0), Side(pair, given, 1)};
    const Answer chosen = sides[0].answer(reference[0]);
    const Answer rejected = sides[1].answer(reference[1]);
    const Dual loss = pair_loss(config_, chosen.as_variable(), rejected);
    sides[0].add_to_gradient(loss.slope / pairs);
    sides[1].add_to_gradient(pair_loss(config_, chosen, rejected.as_variable()).slope / pairs);

    const double higher = implied_reward(config_, chosen).value;
    const double lower = implied_reward(config_, rejected).value;
    pair.add({loss.value, higher - lower, higher > lower ? 1.0 : 0.0, higher, lower});
  }

  static void score_language(const ScoredRow& pair, double all_tokens) {
    const Side chat(pair, pair.row, 0);
    chat.add_to_gradient(-1 / all_tokens);
    const Answer whole = chat.answer();
    pair.totals[kLanguageLoss] -= whole.log_probability.value;
    pair.totals[kLanguageLoss + 1] += whole.tokens;
  }

  Metrics means(const std::vector<double>& totals, int64_t pairs) const {
    Metrics metrics;
    for (size_t i = 0; i < kPairMetrics.size(); ++i) {
      metrics.emplace_back(kPairMetrics.at(i), totals[i] / static_cast<double>(pairs));
    }
    if (is_orpo()) {
      metrics.emplace_back("nll_loss", totals[kLanguageLoss] / totals[kLanguageLoss + 1]);
      metrics[0].second += metrics.back().second;
    }
    return metrics;
  }

  std::vector<double> ask_reference(const data::Dataset& pairs,
                                    const std::vector<int64_t>& rows) const {
    const auto note = [](const ScoredRow& pair) {
      for (const size_t side : {0, 1}) {
        pair.totals[(2 * pair.index) + side] =
            Side(pair, pair.row, side).answer().log_probability.value;
      }
    };
    return RowObjective{note, 2 * std::ssize(rows)}.evaluate_reference(runner_,
                                                                       runner_.read(pairs, rows));
  }

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  Reference reference_;
};

}  // namespace

std::unique_ptr<Algorithm> make_dpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config) {
  return std::make_unique<Dpo>(runner, data, config);
}

}  // namespace sluice::objectives
