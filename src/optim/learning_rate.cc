#include "src/optim/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice::optim {
namespace {

bool is_deepspeeds(LrShape shape) {
  return shape == LrShape::kWarmupLr || shape == LrShape::kWarmupDecayLr ||
         shape == LrShape::kWarmupCosineLr;
}

double count_warmup_steps(const LrConfig& config, double total) {
  const double steps = config.warmup_steps < 1 ? std::ceil(total * config.warmup_steps)
                                               : std::floor(config.warmup_steps);
  return steps == 1 && is_deepspeeds(config.type) ? 2 : steps;
}

// From 0 to 1 over the warm-up.
double rise(const LrConfig& config, double step, double warmup) {
  const WarmupType usual = is_deepspeeds(config.type) ? WarmupType::kLog : WarmupType::kLinear;
  if (step == 0) return 0;  // also where log(warmup) is 0
  return config.warmup_type.value_or(usual) == WarmupType::kLog
             ? std::log(step + 1) / std::log(warmup)
             : step / warmup;
}

}  // namespace

void LrConfig::declare(Fields& fields) {
  fields.add("schedule.type", type, codec::choice<LrShape>(),
             "The learning rate's course after the warm-up: transformers' three, or DeepSpeed's");
  fields.add("schedule.warmup_steps", warmup_steps, codec::number(),
             "Steps over which the rate rises; below 1, a share of the run");
  fields.add("schedule.min_lr", min_lr, codec::number(), "The rate that a decay ends at");
  fields.add("schedule.warmup_min_lr", warmup_min_lr, codec::number(),
             "The rate that the warm-up starts from");
  fields.add("schedule.warmup_type", warmup_type, codec::or_auto(codec::choice<WarmupType>()),
             "How the rate rises; auto is log for DeepSpeed's schedules, else linear");
  fields.add("schedule.total_steps", total_steps, codec::or_auto(codec::integer(1)),
             "The step at which a decay ends; auto is the run's last");
}

void LrConfig::validate(double peak) const {
  for (const auto& [key, rate] :
       {std::pair{"schedule.min_lr", min_lr}, std::pair{"schedule.warmup_min_lr", warmup_min_lr}}) {
    if (rate <= peak) continue;
    throw InputError(key, " is ", rate, "; expected at most optimizer.lr, which is ", peak,
                     ". It is a rate, not a share of the peak");
  }
}

double learning_rate(const LrConfig& config, double peak, int64_t updates_done,
                     int64_t total_steps) {
  const auto done = static_cast<double>(updates_done);
  const auto total = static_cast<double>(config.total_steps.value_or(total_steps));
  const double warmup = count_warmup_steps(config, total);
  const auto above = [&](double floor, double height) { return floor + ((peak - floor) * height); };

  // DeepSpeed's count starts at -1, so it lags by one. Only its cosine makes up for that.
  const double step = is_deepspeeds(config.type) ? std::max(0.0, done - 1) : done;
  if (step < warmup) {
    if (config.type == LrShape::kWarmupCosineLr && done == 0) return 0;
    return above(config.warmup_min_lr, rise(config, step, warmup));
  }

  const double span = std::max(1.0, total - warmup);
  if (config.type == LrShape::kLinear || config.type == LrShape::kWarmupDecayLr) {
    return above(config.min_lr, std::max(0.0, (total - step) / span));
  }
  if (config.type == LrShape::kCosine || config.type == LrShape::kWarmupCosineLr) {
    const double progress = std::min(1.0, (done - warmup) / span);
    return above(config.min_lr, 0.5 * (1 + std::cos(std::numbers::pi * progress)));
  }
  return peak;
}

}  // namespace sluice::optim
