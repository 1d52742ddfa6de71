#include "src/objectives/grpo.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/objectives/losses.h"
#include "src/objectives/player.h"
#include "src/objectives/rollout.h"
#include "src/objectives/row_objective.h"

namespace sluice::objectives {
namespace {

// The loss comes weighted, and the others are sums over tokens.
enum GrpoTotal : uint8_t { kWeightedLoss, kKlSum, kRatioSum, kClippedTokens, kGrpoTotals };

// What each token of a completion counts for in the loss.
double token_weight(const ObjectiveConfig& config, const Rollout& rollout, int64_t index) {
  const int64_t completions = rollout.counts().rows;
  int64_t tokens = rollout.tokens();
  if (config.loss() == Loss::kDrGrpo) tokens = completions * config.sampling.max_new_tokens;
  if (config.loss() == Loss::kGspo) tokens = completions * rollout.length(index);
  return 1 / static_cast<double>(tokens);
}

void score_completion(const ObjectiveConfig& config, const Rollout& rollout, int64_t index,
                      const ScoredRow& row) {
  const int64_t count = rollout.length(index);
  const std::span<const float> now = row.log_probabilities.last(count);
  const auto earlier = [&](const std::vector<double>& all, int64_t token) -> double {
    return all.empty() ? now[token] : all[rollout.start(index) + token];
  };
  std::vector<double> log_ratios(count);
  for (int64_t i = 0; i < count; ++i) log_ratios[i] = now[i] - earlier(rollout.sampled_from, i);
  // Under GSPO all tokens share their mean. Each then has 1 / count of a part in `count` equal
  // terms, so its slope is still that of one term.
  if (config.loss() == Loss::kGspo) {
    const double sum = std::accumulate(log_ratios.begin(), log_ratios.end(), 0.0);
    std::ranges::fill(log_ratios, sum / static_cast<double>(count));
  }

  const double advantage = rollout.advantage(index);
  const double weight = token_weight(config, rollout, index);
  for (int64_t i = 0; i < count; ++i) {
    const Dual policy = policy_loss(config, Dual::variable(log_ratios[i]), advantage);
    const Dual kl = kl_estimate(Dual::variable(now[i]), earlier(rollout.reference, i));
    const Dual loss = weight * (policy + (config.beta() * kl));
    row.gradient.last(count)[i] = static_cast<float>(loss.slope);
    const double ratio = std::exp(log_ratios[i]);
    row.add({loss.value, kl.value, ratio, policy.value > -ratio * advantage ? 1.0 : 0.0});
  }
}

class Grpo final : public Algorithm {
 public:
  Grpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
       const ObjectiveConfig& config, const GrpoContext& context)
      : runner_(runner),
        data_(data),
        config_(config),
        player_(runner, config, context.prompting,
                {context.reward, data.corpus.encode_stats.columns, context.total_steps}),
        key_(runner.model().seed),
        has_dropout_(context.has_dropout) {}

  void prepare(const ResumeContext& context) override {
    if (!context.checkpoint) return;
    steps_done_ = context.checkpoint->manifest().step;
    runner_.world().together([&] {
      rollout_ = Rollout::find(context.checkpoint->folder(), config_.scales_rewards());
      // Under checkpoint.allow_changes it may not suit this run any more.
      if (rollout_ && !has_room_for(*rollout_)) rollout_.reset();
    });
  }

  Outcome step(const StepInput& input) override {
    const int64_t received = runner_.runtime().store().collective_bytes();
    const bool is_new = input.repeat == 0 || !rollout_;
    if (is_new) roll_out(input.batch);
    const std::vector<int64_t> rows = rows_that_count();
    Outcome outcome{.batch = runner_.read(*rollout_, rows)};
    const bool serves_again = input.repeat + 1 < config_.updates_per_rollout;
    if (is_new) {
      outcome.completions = sample_of_completions();
      ask_before_updating(rows, outcome.batch, serves_again);
    }

    outcome.result = update(rows, outcome.batch, input, serves_again);
    outcome.result.collective_bytes = runner_.runtime().store().collective_bytes() - received;
    outcome.metrics = metrics_of(outcome.result.totals, outcome.batch.trained_tokens);
    if (!serves_again) rollout_.reset();
    ++steps_done_;
    return outcome;
  }

  // One completion of each prompt, with the same random numbers each time. That has no loss.
  std::optional<Evaluation> evaluate(const StopCheck& should_stop) override {
    std::map<size_t, std::vector<Rollout::Episode>> by_source;
    const auto add = [&](const runtime::TrainingData::EvaluationBatch& batch) {
      const RandomKey key = key_.with("evaluation").with(batch.rows[0]);
      std::ranges::move(player_.play({*data_.corpus.eval, batch.rows, 1, key, steps_done_}),
                        std::back_inserter(by_source[batch.source]));
    };
    if (!for_each_evaluation_batch(runner_, data_, should_stop, add)) return std::nullopt;

    Evaluation evaluation{.measure = measure()};
    std::vector<Rollout::Episode> all;
    for (auto& [source, episodes] : by_source) {
      if (!data_.corpus.eval_names.empty()) {
        evaluation.by_source.emplace_back(data_.corpus.eval_names[source],
                                          measure().in(describe_episodes(episodes)));
      }
      std::ranges::move(episodes, std::back_inserter(all));
    }
    evaluation.metrics = describe_episodes(all);
    evaluation.metrics.emplace(evaluation.metrics.begin(), "loss",
                               std::numeric_limits<double>::quiet_NaN());
    return evaluation;
  }

  Measure measure() const override { return {"reward", /*is_gain=*/true}; }

  void save_to(const std::filesystem::path& folder) const override {
    if (rollout_) rollout_->save_to(folder);
  }

 private:
  void roll_out(int64_t batch) {
    rollout_.emplace(
        player_.play({*data_.corpus.train, data_.sampler.batch(batch), config_.group_size,
                      key_.with("rollout").with(batch), steps_done_}),
        config_.group_size, config_.scales_rewards());
    warn_if_stuck();
  }

  // With no advantage, a completion adds nothing to the loss, unless by its KL divergence or its
  // routing. The first stays if none counts, since the optimizer still takes its step.
  std::vector<int64_t> rows_that_count() const {
    const bool all_count = config_.has_reference() || runner_.model().options.router_loss > 0;
    std::vector<int64_t> rows;
    for (int64_t i = 0; i < rollout_->counts().rows; ++i) {
      if (all_count || rollout_->advantage(i) != 0) rows.push_back(i);
    }
    return rows.empty() ? std::vector<int64_t>{0} : rows;
  }

  // Copies a row's log-probabilities to their place among those of all the rollout's tokens.
  void note(const ScoredRow& row, int64_t index, std::span<double> all) const {
    std::ranges::copy(row.log_probabilities.last(rollout_->length(index)),
                      all.begin() + rollout_->start(index));
  }

  // These come from the kernels and the batches of training, not those of generation, so that a
  // model that has not moved has a ratio of exactly 1.
  void ask_before_updating(const std::vector<int64_t>& rows, const runtime::GlobalBatch& batch,
                           bool serves_again) {
    const RowObjective notes{[&](const ScoredRow& row) { note(row, rows[row.index], row.totals); },
                             rollout_->tokens(), config_.sampling.temperature};
    if (config_.has_reference()) rollout_->reference = notes.evaluate_reference(runner_, batch);
    // With no dropout, the first update finds the same numbers on its way.
    if (serves_again && has_dropout_) rollout_->sampled_from = notes.evaluate(runner_, batch);
  }

  engine::StepResult update(const std::vector<int64_t>& rows, const runtime::GlobalBatch& batch,
                            const StepInput& input, bool serves_again) {
    constexpr double kUnknown = std::numeric_limits<double>::lowest();
    runner_.note("training");
    const bool is_on_policy = rollout_->sampled_from.empty();
    const bool keeps_numbers = is_on_policy && serves_again;
    std::vector kept(keeps_numbers ? rollout_->tokens() : 0, kUnknown);
    const auto score = [&](const ScoredRow& row) {
      score_completion(config_, *rollout_, rows[row.index], row);
      if (keeps_numbers) note(row, rows[row.index], kept);
    };
    const RowObjective objective{score, kGrpoTotals, config_.sampling.temperature,
                                 /*is_linear=*/is_on_policy && !config_.has_reference()};
    engine::StepResult result = objective.train(runner_, batch, {input.lr, input.dropout});
    if (keeps_numbers) {
      runner_.world().all_reduce(kept, Reduction::kMax);  // ranks that share a row have the same
      std::ranges::replace(kept, kUnknown, 0.0);
      rollout_->sampled_from = std::move(kept);
    }
    return result;
  }

  Metrics metrics_of(const std::vector<double>& totals, int64_t trained_tokens) const {
    const auto tokens = static_cast<double>(trained_tokens);
    Metrics metrics = rollout_->metrics();
    metrics.emplace(metrics.begin(), "loss", totals[kWeightedLoss]);
    metrics.insert(metrics.end(), {{"kl", totals[kKlSum] / tokens},
                                   {"ratio", totals[kRatioSum] / tokens},
                                   {"clipped", totals[kClippedTokens] / tokens}});
    return metrics;
  }

  std::vector<Json> sample_of_completions() const {
    std::vector<Json> lines(std::min(config_.log_completions, rollout_->counts().rows));
    for (int64_t i = 0; i < std::ssize(lines); ++i) {
      lines[i] = player_.describe(rollout_->episode(i));
      lines[i]["advantage"] = rollout_->advantage(i);
    }
    return lines;
  }

  void warn_if_stuck() {
    constexpr int kTooMany = 5;
    flat_rollouts_ = rollout_->is_flat() ? flat_rollouts_ + 1 : 0;
    if (flat_rollouts_ != kTooMany) return;
    log::warning("for ", kTooMany,
                 " rollouts no group's rewards have differed, so they teach nothing: ",
                 describe_metrics(rollout_->metrics(), 2),
                 ". Check objective.reward and objective.max_new_tokens");
  }

  bool has_room_for(const Rollout& rollout) const {
    const int64_t rows = rollout.counts().rows;
    for (int64_t i = 0; i < rows; ++i) {
      if (std::ssize(rollout.row(i).tokens) > runner_.layout().sequence_length) return false;
    }
    return rows <= data_.global_batch;
  }

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  Player player_;
  RandomKey key_;
  bool has_dropout_;
  int64_t steps_done_ = 0;
  std::optional<Rollout> rollout_;  // while it has updates to come
  int64_t flat_rollouts_ = 0;       // in a row
};

}  // namespace

std::unique_ptr<Algorithm> make_grpo(runtime::ModelRunner& runner,
                                     const runtime::TrainingData& data,
                                     const ObjectiveConfig& config, const GrpoContext& context) {
  return std::make_unique<Grpo>(runner, data, config, context);
}

}  // namespace sluice::objectives
