// The formulas of objective.loss, each a function of log-probabilities. To add a loss, write its
// value: the gradient follows. docs/objectives.md has them too. No LibTorch.
#pragma once

#include "src/objectives/config.h"
#include "src/objectives/dual.h"

namespace sluice::objectives {

// The trained tokens of a sequence.
struct Answer {
  Dual log_probability;  // of them all
  double tokens = 0;
  double reference = 0;  // the reference model's log-probability, if the loss has one

  Dual gain() const { return log_probability - reference; }
  Dual per_token() const { return log_probability / tokens; }
  Answer as_variable() const { return {Dual::variable(log_probability.value), tokens, reference}; }
};

// What the model implies that an answer is worth.
Dual implied_reward(const ObjectiveConfig& config, const Answer& answer);

// For ORPO this leaves out the next token's loss, which is a mean over the batch's tokens.
Dual pair_loss(const ObjectiveConfig& config, const Answer& chosen, const Answer& rejected);

// `kl` is how much the model has gained on answers to other prompts.
Dual kto_loss(const ObjectiveConfig& config, const Answer& answer, bool is_good, double kl);

// PPO's clipped loss, of a token or a whole completion.
Dual policy_loss(const ObjectiveConfig& config, Dual log_ratio, double advantage);
// Schulman's estimate of the KL divergence from one token, which is never negative.
Dual kl_estimate(Dual log_probability, double reference);

}  // namespace sluice::objectives
