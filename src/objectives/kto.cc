#include "src/objectives/kto.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "src/data/rows/datasets.h"
#include "src/objectives/losses.h"
#include "src/objectives/reference.h"
#include "src/objectives/row_objective.h"

namespace sluice::objectives {
namespace {

// Sums over rows.
enum KtoTotal : uint8_t { kLoss, kKl, kGoodRows, kGoodRewards, kBadRows, kBadRewards, kKtoTotals };

double log_probability_of(const ScoredRow& row) {
  return std::accumulate(row.log_probabilities.begin(), row.log_probabilities.end(), 0.0);
}

// One chat's prompt with another's answer, as far as `length` tokens go.
data::Row mismatched(const data::Row& asking, const data::Row& answering, int64_t length) {
  const auto prompt_length = [](const data::Row& chat) {
    const auto is_trained = [](int32_t target) { return target != kUntrained; };
    return std::ranges::find_if(chat.targets, is_trained) - chat.targets.begin() + 1;
  };
  const int64_t prompt = prompt_length(asking);
  const int64_t skipped = prompt_length(answering);
  data::Row row{.tokens = {asking.tokens.begin(), asking.tokens.begin() + prompt},
                .targets = std::vector(prompt - 1, kUntrained)};
  const int64_t answer = std::min(std::ssize(answering.tokens) - skipped, length - prompt);
  std::copy_n(answering.tokens.begin() + skipped, answer, std::back_inserter(row.tokens));
  std::copy_n(answering.targets.begin() + skipped - 1, answer, std::back_inserter(row.targets));
  row.targets.push_back(kUntrained);
  row.segment_lengths = {narrow<int32_t>(row.tokens.size())};
  return row;
}

// For each row, the one whose answer is put after its prompt. As in TRL that is the row before it
// in its first batch, and stays so in later epochs, so that the reference is asked only once. Pairs
// give two rows each, which share their prompt, so they go two rows back.
class Partners {
 public:
  // The first epoch of a mixture may leave rows out, and those go by the file's order.
  Partners(const data::Dataset& dataset, bool has_pairs)
      : has_pairs_(has_pairs), by_row_(dataset.counts().rows) {
    std::iota(by_row_.begin(), by_row_.end(), 0);
    add_batch(std::vector(by_row_));
  }

  void add_batch(const std::vector<int64_t>& rows) {
    const size_t back = has_pairs_ && rows.size() > 2 ? 2 : 1;
    for (size_t i = 0; i < rows.size(); ++i) by_row_[rows[(i + back) % rows.size()]] = rows[i];
  }
  int64_t operator[](int64_t row) const { return by_row_[row]; }

 private:
  bool has_pairs_;
  std::vector<int64_t> by_row_;
};

class Kto final : public Algorithm {
 public:
  Kto(runtime::ModelRunner& runner, const runtime::TrainingData& data,
      const ObjectiveConfig& config)
      : runner_(runner),
        data_(data),
        config_(config),
        reference_(runner, data, config, std::bind_front(&Kto::ask_reference, this),
                   str(to_text(data.sampler.batch(0)), data.global_batch, " ",
                       runner.layout().sequence_length)) {
    const data::Corpus& corpus = data.corpus;
    const bool has_pairs = corpus.encode_stats.pairs > 0;
    const auto add = [&](const data::Dataset& dataset) -> Partners& {
      return partners_.try_emplace(&dataset, dataset, has_pairs).first->second;
    };
    Partners& trained = add(*corpus.train);
    for (int64_t batch = 0; batch < data.sampler.steps_per_epoch(); ++batch)
      trained.add_batch(data.sampler.batch(batch));
    if (!corpus.eval) return;
    Partners& evaluated = add(*corpus.eval);
    for (const auto& batch : data.evaluation_batches()) evaluated.add_batch(batch.rows);
  }

  void prepare(const ResumeContext& context) override { reference_.prepare(context); }

  Outcome step(const StepInput& input) override {
    const data::Dataset& dataset = *data_.corpus.train;
    const std::vector<int64_t> rows = data_.sampler.batch(input.batch);
    const RowObjective loss = objective(dataset, rows);
    runtime::GlobalBatch batch = read_own(dataset, rows);
    runner_.note("training");
    const engine::StepResult result = loss.train(runner_, batch, {input.lr, input.dropout});
    return {std::move(batch), result, means(result.totals)};
  }

  std::optional<Evaluation> evaluate(const StopCheck& should_stop) override {
    const data::Dataset& dataset = *data_.corpus.eval;
    const auto sums_of = [&](const std::vector<int64_t>& rows) {
      return objective(dataset, rows).evaluate(runner_, read_own(dataset, rows));
    };
    return evaluate_by_sums(runner_, data_, should_stop, sums_of, means);
  }

 private:
  runtime::GlobalBatch read_own(const data::Dataset& dataset,
                                const std::vector<int64_t>& rows) const {
    const auto make = [&](int64_t row) { return data::JudgedChat(dataset.row(row)).chat; };
    return runner_.read(data::DerivedRows(dataset, make), rows);
  }

  runtime::GlobalBatch read_mismatched(const data::Dataset& dataset,
                                       const std::vector<int64_t>& rows) const {
    const auto make = [&](int64_t row) {
      const int64_t partner = partners_.at(&dataset)[row];
      return mismatched(data::JudgedChat(dataset.row(row)).chat,
                        data::JudgedChat(dataset.row(partner)).chat,
                        runner_.layout().sequence_length);
    };
    return runner_.read(data::DerivedRows(dataset, make), rows);
  }

  // Gives each row's log-probability.
  static RowObjective noting(const std::vector<int64_t>& rows) {
    return {[](const ScoredRow& row) { row.totals[row.index] = log_probability_of(row); },
            std::ssize(rows)};
  }

  // For each row, of its own answer and of its partner's.
  std::vector<double> ask_reference(const data::Dataset& dataset,
                                    const std::vector<int64_t>& rows) const {
    const std::vector own = noting(rows).evaluate_reference(runner_, read_own(dataset, rows));
    const std::vector other =
        noting(rows).evaluate_reference(runner_, read_mismatched(dataset, rows));
    std::vector<double> both;
    for (size_t i = 0; i < rows.size(); ++i) both.insert(both.end(), {own[i], other[i]});
    return both;
  }

  // The loss needs the whole batch's KL estimate, which takes a forward pass of its own.
  RowObjective objective(const data::Dataset& dataset, const std::vector<int64_t>& rows) const {
    const auto count = static_cast<double>(rows.size());
    std::vector<double> reference = reference_.of(dataset, rows);
    const std::vector other = noting(rows).evaluate(runner_, read_mismatched(dataset, rows));
    double gain = 0;
    for (size_t i = 0; i < rows.size(); ++i) gain += other[i] - reference[(2 * i) + 1];

    const auto score = [this, &dataset, &rows, count, kl = std::max(gain / count, 0.0),
                        reference = std::move(reference)](const ScoredRow& row) {
      const bool is_good = data::JudgedChat(dataset.row(rows[row.index])).is_good;
      const Answer answer{Dual::variable(log_probability_of(row)),
                          static_cast<double>(row.row.trained_tokens()), reference[2 * row.index]};
      const Dual loss = kto_loss(config_, answer, is_good, kl);
      std::ranges::fill(row.gradient, static_cast<float>(loss.slope / count));
      row.add({loss.value, kl});
      row.totals[is_good ? kGoodRows : kBadRows] += 1;
      row.totals[is_good ? kGoodRewards : kBadRewards] += implied_reward(config_, answer).value;
    };
    return {score, kKtoTotals};
  }

  // A side that has no rows has no mean.
  static Metrics means(const std::vector<double>& totals) {
    const double rows = totals[kGoodRows] + totals[kBadRows];
    const double good = totals[kGoodRewards] / totals[kGoodRows];
    const double bad = totals[kBadRewards] / totals[kBadRows];
    return {{"loss", totals[kLoss] / rows},
            {"margin", good - bad},
            {"kl", totals[kKl] / rows},
            {"chosen_reward", good},
            {"rejected_reward", bad}};
  }

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  Reference reference_;
  std::map<const data::Dataset*, Partners> partners_;
};

}  // namespace

std::unique_ptr<Algorithm> make_kto(runtime::ModelRunner& runner, const runtime::TrainingData& data,
                                    const ObjectiveConfig& config) {
  return std::make_unique<Kto>(runner, data, config);
}

}  // namespace sluice::objectives
