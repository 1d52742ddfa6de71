#include "src/objectives/grpo.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "sluice/core/log.h"
#include "src/data/rows/datasets.h"
#include "src/objectives/reward.h"
#include "src/objectives/rollout.h"
#include "src/objectives/row_objective.h"

namespace sluice::objectives {
namespace {

constexpr std::array kTokenMetrics{"loss", "kl", "ratio", "clipped"};

void score_completion(const ObjectiveConfig& config, const Rollout& rollout, const ScoredRow& row) {
  const int64_t start = rollout.start(row.index);
  const int64_t count = rollout.start(row.index + 1) - start;
  const auto all_tokens = static_cast<double>(rollout.start(rollout.counts().rows));
  const double advantage = rollout.advantage(row.index);
  for (int64_t i = 0; i < count; ++i) {
    const double now = row.log_probabilities.last(count)[i];
    const auto earlier = [&](const std::vector<double>& all) {
      return all.empty() ? now : all[start + i];
    };
    const double ratio = std::exp(now - earlier(rollout.sampled_from));
    const double bounded = std::clamp(ratio, 1 - config.clip_eps, 1 + config.clip_eps);
    const bool clipped = bounded * advantage < ratio * advantage;
    // Schulman's estimate of the KL divergence, which is never negative.
    const double shortfall = earlier(rollout.reference) - now;
    const double kl = std::expm1(shortfall) - shortfall;

    const double loss = (config.beta() * kl) - ((clipped ? bounded : ratio) * advantage);
    const double slope =
        -(config.beta() * std::expm1(shortfall)) - (clipped ? 0 : ratio * advantage);
    row.gradient.last(count)[i] = static_cast<float>(slope / all_tokens);
    const std::array<double, kTokenMetrics.size()> metrics{loss, kl, ratio, clipped ? 1.0 : 0.0};
    std::ranges::transform(metrics, row.totals, row.totals.begin(), std::plus<>());
  }
}

void require_rewards(const std::vector<double>& rewards, size_t attempts) {
  if (rewards.size() != attempts) {
    throw Error("there are ", rewards.size(), " rewards for ", attempts,
                " completions; expected one for each, in their order");
  }
  for (const double reward : rewards) {
    if (!std::isfinite(reward)) throw Error("a reward is ", reward, "; expected a finite number");
  }
}

class Grpo final : public Algorithm {
 public:
  Grpo(runtime::ModelRunner& runner, const runtime::TrainingData& data,
       const ObjectiveConfig& config, const data::Prompting& prompting, RewardFunction reward)
      : runner_(runner),
        data_(data),
        config_(config),
        generator_(runner, config.sampling, prompting),
        key_(runner.model().seed),
        reward_(std::move(reward)) {
    runner_.world().together([&] {
      if (!reward_)
        reward_ = make_reward(config_, [this] { runner_.note("waiting for the rewards"); });
    });
  }

  void prepare(const ResumeContext& context) override {
    runner_.world().together([&] {
      if (context.checkpoint) rollout_ = Rollout::find(context.checkpoint->folder());
      // Under checkpoint.allow_changes it may not suit this run any more.
      if (rollout_ && !has_room_for(*rollout_)) rollout_.reset();
    });
  }

  Outcome step(const StepInput& input) override {
    const int64_t received = runner_.runtime().store().collective_bytes();
    const bool is_new = input.repeat == 0 || !rollout_;
    if (is_new) {
      rollout_.emplace(play(*data_.corpus.train, data_.sampler.batch(input.batch),
                            config_.group_size, key_.with("rollout").with(input.batch)),
                       config_.group_size);
    }
    std::vector<int64_t> rows(rollout_->counts().rows);
    std::iota(rows.begin(), rows.end(), 0);
    runtime::GlobalBatch batch = runner_.read(*rollout_, rows);
    if (is_new) {
      record_log_probabilities(batch);
      warn_if_stuck();
    }

    runner_.note("training");
    const auto score = [this](const ScoredRow& row) { score_completion(config_, *rollout_, row); };
    engine::StepResult result =
        RowObjective{score, kTokenMetrics.size(), config_.sampling.temperature}.train(
            runner_, batch, {input.lr, input.dropout});
    result.collective_bytes = runner_.runtime().store().collective_bytes() - received;

    Metrics metrics = rollout_->metrics();
    for (size_t i = 0; i < kTokenMetrics.size(); ++i) {
      metrics.emplace(i == 0 ? metrics.begin() : metrics.end(), kTokenMetrics.at(i),
                      result.totals[i] / static_cast<double>(batch.trained_tokens));
    }
    if (input.repeat + 1 == config_.updates_per_rollout) rollout_.reset();
    return {std::move(batch), result, std::move(metrics)};
  }

  // One completion of each prompt, with the same random numbers each time. That has no loss.
  std::optional<Metrics> evaluate(const StopCheck& should_stop) override {
    std::vector<Rollout::Episode> episodes;
    const auto add = [&](const std::vector<int64_t>& rows) {
      std::ranges::move(play(*data_.corpus.eval, rows, 1, key_.with("evaluation").with(rows[0])),
                        std::back_inserter(episodes));
    };
    if (!for_each_evaluation_batch(runner_, data_, should_stop, add)) return std::nullopt;
    Metrics metrics = describe_episodes(episodes);
    metrics.emplace(metrics.begin(), "loss", std::numeric_limits<double>::quiet_NaN());
    return metrics;
  }

  void save_to(const std::filesystem::path& folder) const override {
    if (rollout_) rollout_->save_to(folder);
  }

 private:
  runtime::Share share_of(int64_t count) const {
    return {count, runner_.world().rank(), runner_.world().size()};
  }
  std::string text_of(const generate::Tokens& tokens) const {
    return valid_utf8(generator_.detokenizer().text(tokens));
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

  // Completes each prompt `tries` times, and has each rank reward its share.
  std::vector<Rollout::Episode> play(const data::Dataset& dataset, const std::vector<int64_t>& rows,
                                     int64_t tries, RandomKey key) const {
    std::vector<generate::Tokens> prompts;
    std::vector<std::string> answers;
    for (const int64_t row : rows) {
      const data::Prompt prompt(dataset.row(row));
      prompts.insert(prompts.end(), tries, prompt.tokens);
      answers.insert(answers.end(), tries, prompt.answer);
    }
    std::vector<generate::Completion> completions = generator_.complete(prompts, key);

    runner_.note("rewarding completions");
    const runtime::Share share = share_of(std::ssize(prompts));
    std::vector<double> rewards(prompts.size());
    runner_.world().together([&] {
      std::vector<Attempt> attempts;
      for (int64_t i = share.first; i < share.end; ++i) {
        attempts.push_back({text_of(prompts[i]), text_of(completions[i].tokens), answers[i],
                            completions[i].truncated});
      }
      const std::vector<double> own = attempts.empty() ? std::vector<double>() : reward_(attempts);
      require_rewards(own, attempts.size());
      std::ranges::copy(own, rewards.begin() + share.first);
    });
    runner_.world().all_reduce(rewards, Reduction::kSum);

    std::vector<Rollout::Episode> episodes(prompts.size());
    for (size_t i = 0; i < episodes.size(); ++i) {
      episodes[i] = {std::move(prompts[i]), std::move(completions[i]), rewards[i]};
    }
    return episodes;
  }

  // With the kernels and the batches of training, not those of generation, so that a model that
  // has not moved has a ratio of exactly 1.
  void record_log_probabilities(const runtime::GlobalBatch& batch) {
    const auto note = [this](const ScoredRow& row) {
      const int64_t start = rollout_->start(row.index);
      std::ranges::copy(row.log_probabilities.last(rollout_->start(row.index + 1) - start),
                        row.totals.begin() + start);
    };
    const RowObjective notes{note, batch.trained_tokens, config_.sampling.temperature};
    if (config_.has_reference()) rollout_->reference = notes.evaluate_reference(runner_, batch);
    if (config_.updates_per_rollout > 1) rollout_->sampled_from = notes.evaluate(runner_, batch);
  }

  runtime::ModelRunner& runner_;
  const runtime::TrainingData& data_;
  const ObjectiveConfig& config_;
  generate::Generator generator_;
  RandomKey key_;
  RewardFunction reward_;
  std::optional<Rollout> rollout_;  // while it has updates to come
  int64_t flat_rollouts_ = 0;       // in a row
};

}  // namespace

std::unique_ptr<Algorithm> make_grpo(runtime::ModelRunner& runner,
                                     const runtime::TrainingData& data,
                                     const ObjectiveConfig& config,
                                     const data::Prompting& prompting,
                                     const RewardFunction& reward) {
  return std::make_unique<Grpo>(runner, data, config, prompting, reward);
}

}  // namespace sluice::objectives
