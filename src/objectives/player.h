#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/generate/generator.h"
#include "src/objectives/reward.h"
#include "src/objectives/rollout.h"

namespace sluice::objectives {

// Samples completions and has them rewarded. Collective.
class Player {
 public:
  struct Round {
    const data::Dataset& prompts;
    std::vector<int64_t> rows;
    int64_t tries = 1;  // for each prompt
    RandomKey key;
    int64_t steps_done = 0;
  };

  // `waiting` in the context is filled in here.
  Player(runtime::ModelRunner& runner, const ObjectiveConfig& config,
         const data::Prompting& prompting, Rewards::Context context);

  // Every rank gets all the episodes, having made and rewarded its share.
  std::vector<Rollout::Episode> play(const Round& round);

  // A line of completions.jsonl, but for its step.
  Json describe(const Rollout::Episode& episode) const;

 private:
  std::string text_of(const generate::Tokens& tokens) const;

  runtime::ModelRunner& runner_;
  generate::Generator generator_;
  std::optional<Rewards> rewards_;
};

}  // namespace sluice::objectives
