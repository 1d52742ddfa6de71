#include "src/objectives/reward.h"

#include <algorithm>
#include <memory>
#include <string_view>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "src/data/python.h"
#include "src/objectives/reward_command.h"

namespace sluice::objectives {
namespace {

using RewardKind = RewardConfig::Kind;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

RewardFunction one_for_each(const std::function<bool(const Attempt&)>& is_right) {
  return [is_right](std::span<const Attempt> attempts) {
    std::vector<double> rewards(attempts.size());
    std::ranges::transform(attempts, rewards.begin(), is_right);
    return rewards;
  };
}

// One process serves the whole run, because math-verify takes a second to load.
RewardFunction make_number_reward(const std::function<void()>& waiting) {
  const auto judge =
      std::make_shared<data::PythonCommand>("judge-numbers", std::vector<std::string>());
  judge->receive();
  return one_for_each([judge, waiting](const Attempt& attempt) {
    waiting();
    judge->send(to_text(Json::array({attempt.completion, attempt.answer})));
    return judge->receive() == "1";
  });
}

}  // namespace

RewardFunction make_reward(const ObjectiveConfig& config, const std::function<void()>& waiting) {
  switch (config.reward.kind) {
    case RewardKind::kNumber:
      return make_number_reward(waiting);
    case RewardKind::kExact:
      return one_for_each(
          [](const Attempt& it) { return trimmed(it.completion) == trimmed(it.answer); });
    case RewardKind::kCommand:
      return make_reward_command(config, waiting);
    default:
      throw InputError("objective.reward is function, which only a program can give, by ",
                       "fine_tune(). Choose another");
  }
}

std::optional<std::string> answer_problem(const RewardConfig& reward, const std::string& answer) {
  if (reward.kind != RewardKind::kNumber && reward.kind != RewardKind::kExact) return std::nullopt;
  const bool is_empty = trimmed(answer).empty();
  // A digit or a command of LaTeX.
  const bool has_value = answer.find_first_of("0123456789\\") != std::string::npos;
  if (reward.kind == RewardKind::kNumber ? has_value : !is_empty) return std::nullopt;
  return str(
      is_empty ? "has no answer" : "has no number in its answer, " + to_text(answer.substr(0, 120)),
      ". Set data.columns.completion to the answers' column, or choose another objective.reward");
}

}  // namespace sluice::objectives
