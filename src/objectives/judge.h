// What a reward is asked, and what it says. No LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "sluice/train/reward_function.h"

namespace sluice::objectives {

// A completion, with all that any kind of reward may want to know of it.
struct Submission {
  int64_t place = 0;  // in its rollout
  Attempt attempt;
  std::vector<int32_t> ids;
  std::string record;  // as in data::Prompt
};

// One with no submissions asks only whether the reward can work.
struct RewardRequest {
  std::span<const Submission> submissions;
  std::span<const std::string> columns;  // of data.train
  int64_t steps_done = 0;
  int64_t total_steps = 0;

  // python/sluice/_rewards/judge.py reads it, and writes what Score::from_json() reads.
  Json to_json() const;
};

struct Score {
  static Score from_json(const Json& json);
  Json to_json() const;

  std::map<std::string, double> rewards;  // by name; NaN for one that does not apply
  std::map<std::string, double> logged;   // what the functions have given to log_metric()
  Json extra = Json::object();            // and to log_extra()
};

// Gives a score for each submission.
using Judge = std::function<std::vector<Score>(const RewardRequest&)>;

// A judge with one reward, which is called `name`.
Judge judge_by(RewardFunction function, std::string name);

// JSON has written what is not finite as null.
double number_in(const Json& item);
std::vector<Score> parse_scores(const std::string& json_list);

}  // namespace sluice::objectives
