#include "src/objectives/losses.h"

namespace sluice::objectives {
namespace {

Dual log_odds(Dual log_probability) {
  constexpr double kAllButCertain = -1e-12;  // certainty has no odds, and fp32 can reach it
  const Dual bounded = min(log_probability, kAllButCertain);
  return bounded - ln(-expm1(bounded));
}

Dual logistic_loss(Dual margin, double smoothing) {
  return -((1 - smoothing) * log_sigmoid(margin)) - (smoothing * log_sigmoid(-margin));
}

}  // namespace

Dual implied_reward(const ObjectiveConfig& config, const Answer& answer) {
  return config.beta() * (config.has_reference() ? answer.gain() : answer.per_token());
}

Dual pair_loss(const ObjectiveConfig& config, const Answer& chosen, const Answer& rejected) {
  const Dual margin = implied_reward(config, chosen) - implied_reward(config, rejected);
  switch (config.loss()) {
    case Loss::kIpo: {
      const Dual gap = (chosen.gain() / chosen.tokens) - (rejected.gain() / rejected.tokens);
      const Dual miss = gap - (0.5 / config.beta());
      return miss * miss;
    }
    case Loss::kOrpo:
      return -config.beta() *
             log_sigmoid(log_odds(chosen.per_token()) - log_odds(rejected.per_token()));
    case Loss::kSimpo:
      return logistic_loss(margin - config.simpo_gamma, config.label_smoothing);
    default:
      return logistic_loss(margin, config.label_smoothing);
  }
}

Dual kto_loss(const ObjectiveConfig& config, const Answer& answer, bool is_good, double kl) {
  const Dual surplus = config.beta() * (answer.gain() - kl);
  return is_good ? config.desirable_weight * sigmoid(-surplus)
                 : config.undesirable_weight * sigmoid(surplus);
}

Dual policy_loss(const ObjectiveConfig& config, Dual log_ratio, double advantage) {
  const Dual ratio = exp(log_ratio);
  const double highest = 1 + config.clip_eps_high.value_or(config.clip_eps);
  const Dual bounded = min(max(ratio, 1 - config.clip_eps), highest);
  return -min(ratio * advantage, bounded * advantage);
}

Dual kl_estimate(Dual log_probability, double reference) {
  const Dual shortfall = reference - log_probability;
  return expm1(shortfall) - shortfall;
}

}  // namespace sluice::objectives
