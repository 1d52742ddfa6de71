// objective.reward. No LibTorch.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "src/objectives/config.h"
#include "src/objectives/judge.h"
#include "src/objectives/reward_process.h"

namespace sluice::objectives {

// All of a run's rewards, for one rank's completions.
class Rewards {
 public:
  struct Context {
    Judge program;                     // for a reward of Kind::kProgram
    std::vector<std::string> columns;  // of data.train
    int64_t total_steps = 0;
    std::function<void()> waiting;  // called again and again while a reward is at work
  };

  // An InputError if one of them cannot work.
  Rewards(const ObjectiveConfig& config, Context context);

  // The Python process begins with these at once. Neither call waits or throws.
  void submit(std::vector<Submission> some, int64_t steps_done);
  void advance();
  // The scores of all that has been submitted since the last time, in the order of their places.
  std::vector<Score> finish(int64_t steps_done);

  // The weighted sum of its rewards; NaN if none applies.
  double total(const Score& score) const;

 private:
  RewardRequest request(std::span<const Submission> some, int64_t steps_done) const;

  Context context_;
  std::map<std::string, double> weights_;
  std::optional<RewardProcess> process_;
  std::vector<Judge> judges_;  // the others, which are asked once all completions have ended
  std::vector<Submission> submitted_;
};

// Why objective.reward could never be earned on a record with this answer, if so.
std::optional<std::string> answer_problem(const ObjectiveConfig& config, const std::string& answer);

}  // namespace sluice::objectives
