#pragma once

#include <memory>

#include "src/data/prompts.h"
#include "src/objectives/algorithm.h"
#include "src/objectives/judge.h"

namespace sluice::objectives {

// What GRPO needs to know of its run.
struct GrpoContext {
  data::Prompting prompting;  // for chats
  Judge reward;               // a program's, which stands in for objective.reward. May be null.
  int64_t total_steps = 0;
  bool has_dropout = false;
};

// Group relative policy optimization: the losses dapo, dr_grpo and gspo.
std::unique_ptr<Algorithm> make_grpo(runtime::ModelRunner& runner,
                                     const runtime::TrainingData& data,
                                     const ObjectiveConfig& config, const GrpoContext& context);

}  // namespace sluice::objectives
