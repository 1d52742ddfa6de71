#include "src/objectives/reward.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <string_view>
#include <utility>

#include "sluice/core/error.h"
#include "src/objectives/reward_command.h"

namespace sluice::objectives {
namespace {

using RewardKind = RewardConfig::Kind;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::vector<double> exact_matches(std::span<const Attempt> attempts) {
  std::vector<double> rewards(attempts.size());
  std::ranges::transform(attempts, rewards.begin(), [](const Attempt& it) {
    return trimmed(it.completion) == trimmed(it.answer);
  });
  return rewards;
}

}  // namespace

Rewards::Rewards(const ObjectiveConfig& config, Context context) : context_(std::move(context)) {
  const std::vector<std::string> names = config.reward_names();
  for (size_t i = 0; i < names.size(); ++i) {
    const RewardConfig& reward = config.rewards[i];
    weights_[names[i]] = reward.weight;
    if (reward.kind == RewardKind::kExact) {
      judges_.push_back(judge_by(exact_matches, names[i]));
    } else if (reward.kind == RewardKind::kCommand) {
      judges_.push_back(
          judge_by(make_reward_command(reward.command, config, context_.waiting), names[i]));
    } else if (reward.kind == RewardKind::kProgram) {
      if (!context_.program) {
        throw InputError("objective.reward is function, which only a program can give. For one in ",
                         R"(a file, write {"function": "FILE.py:NAME"})");
      }
      judges_.push_back(context_.program);
    }
  }
  for (const Judge& judge : judges_) judge(request({}, 0));
  if (config.has_reward(RewardKind::kFunction) || config.has_reward(RewardKind::kNumber))
    process_.emplace(config, request({}, 0), context_.waiting);
}

RewardRequest Rewards::request(std::span<const Submission> some, int64_t steps_done) const {
  return {some, context_.columns, steps_done, context_.total_steps};
}

void Rewards::submit(std::vector<Submission> some, int64_t steps_done) {
  if (process_) process_->submit(request(some, steps_done));
  std::ranges::move(some, std::back_inserter(submitted_));
}

void Rewards::advance() {
  if (process_) process_->advance();
}

std::vector<Score> Rewards::finish(int64_t steps_done) {
  std::vector<Submission> all = std::exchange(submitted_, {});
  if (all.empty()) return {};
  std::ranges::sort(all, {}, &Submission::place);
  std::vector<Score> scores(all.size());
  const auto add = [&](size_t to, Score& more) {
    scores.at(to).rewards.merge(more.rewards);
    scores[to].logged.merge(more.logged);
    scores[to].extra.update(more.extra);
  };
  for (const Judge& judge : judges_) {
    size_t next = 0;
    for (Score& score : judge(request(all, steps_done))) add(next++, score);
  }
  if (!process_) return scores;
  size_t next = 0;
  for (auto& [place, score] : process_->finish()) add(next++, score);
  return scores;
}

double Rewards::total(const Score& score) const {
  std::optional<double> sum;
  for (const auto& [name, value] : score.rewards) {
    const double weight = weights_.contains(name) ? weights_.at(name) : 1;  // a program's have none
    if (!std::isnan(value)) sum = sum.value_or(0) + (weight * value);
  }
  return sum.value_or(std::numeric_limits<double>::quiet_NaN());
}

std::optional<std::string> answer_problem(const ObjectiveConfig& config,
                                          const std::string& answer) {
  const bool is_empty = trimmed(answer).empty();
  // A digit or a command of LaTeX.
  const bool has_value = answer.find_first_of("0123456789\\") != std::string::npos;
  const bool is_of_no_use = (config.has_reward(RewardKind::kNumber) && !has_value) ||
                            (config.has_reward(RewardKind::kExact) && is_empty);
  if (!is_of_no_use) return std::nullopt;
  return str(
      is_empty ? "has no answer" : "has no number in its answer, " + to_text(answer.substr(0, 120)),
      ". Set data.columns.completion to the answers' column, or choose another objective.reward");
}

}  // namespace sluice::objectives
