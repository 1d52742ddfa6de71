#include "src/objectives/judge.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include "sluice/core/error.h"

namespace sluice::objectives {

Json RewardRequest::to_json() const {
  Json list = Json::array();
  for (const auto& [place, attempt, ids, record] : submissions) {
    list.push_back({{"completion", attempt.completion},
                    {"answer", attempt.answer},
                    {"ids", ids},
                    {"record", record}});
  }
  return {{"submissions", list},
          {"columns", std::vector(columns.begin(), columns.end())},
          {"steps_done", steps_done},
          {"total_steps", total_steps}};
}

Score Score::from_json(const Json& json) {
  Score score{.logged = json.at("logged"), .extra = json.at("extra")};
  for (const auto& [name, value] : json.at("rewards").items())
    score.rewards[name] = number_in(value);
  return score;
}

Json Score::to_json() const { return {{"rewards", rewards}, {"logged", logged}, {"extra", extra}}; }

Judge judge_by(RewardFunction function, std::string name) {
  return [function = std::move(function), name = std::move(name)](const RewardRequest& request) {
    std::vector<Attempt> attempts;
    std::ranges::transform(request.submissions, std::back_inserter(attempts), &Submission::attempt);
    std::vector<Score> scores;
    for (const double reward : attempts.empty() ? std::vector<double>() : function(attempts)) {
      if (!std::isfinite(reward)) throw Error("a reward is ", reward, "; expected a finite number");
      scores.push_back({.rewards = {{name, reward}}});
    }
    if (scores.size() == attempts.size()) return scores;
    throw Error("there are ", scores.size(), " rewards for ", attempts.size(),
                " completions; expected one for each, in their order");
  };
}

double number_in(const Json& item) {
  return item.is_null() ? std::numeric_limits<double>::quiet_NaN() : item.get<double>();
}

std::vector<Score> parse_scores(const std::string& json_list) {
  std::vector<Score> scores;
  for (const Json& item : Json::parse(json_list)) scores.push_back(Score::from_json(item));
  return scores;
}

}  // namespace sluice::objectives
