#include "sluice/scaler/loss_scale.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/fields.h"
#include "sluice/core/error.h"

namespace sluice {
namespace {

using Fp32 = std::numeric_limits<float>;

template <class T>
T read_entry(const Json& state, const char* key, const Codec<T>& codec) {
  const bool present = state.contains(key);
  if (const auto value = present ? codec.read(state.at(key)) : std::nullopt) return *value;
  throw InputError("in the scaler's saved state, ", key, " is ",
                   present ? to_text(state.at(key)) : "missing", "; expected ", codec.expected);
}

ScalerConfig validated(const ScalerConfig& config) {
  config.validate();
  return config;
}

}  // namespace

LossScale::LossScale(const ScalerConfig& config)
    : config_(validated(config)), scale_(static_cast<float>(config.initial_scale)) {}

ScaleOutcome LossScale::update(bool overflow) {
  if (overflow) return back_off();
  count_clean_step();
  return ScaleOutcome::kClean;
}

// Here and below, products are taken in double and rounded once, as PyTorch takes them.
ScaleOutcome LossScale::back_off() {
  clean_steps_ = 0;
  if (config_.backoff_factor == 1) return ScaleOutcome::kFixed;
  if (tolerated_ + 1 < config_.hysteresis) {
    ++tolerated_;
    return ScaleOutcome::kSearching;
  }
  if (scale_ <= static_cast<float>(config_.min_scale)) return ScaleOutcome::kAtFloor;
  scale_ = static_cast<float>(std::max(scale_ * config_.backoff_factor, config_.min_scale));
  return ScaleOutcome::kSearching;
}

void LossScale::count_clean_step() {
  if (++clean_steps_ < config_.growth_interval) return;
  clean_steps_ = 0;
  tolerated_ = 0;
  const auto grown = static_cast<float>(scale_ * config_.growth_factor);
  if (std::isfinite(grown)) scale_ = grown;
}

Json LossScale::state() const {
  return {{"scale", scale_}, {"clean_steps", clean_steps_}, {"tolerated_overflows", tolerated_}};
}

void LossScale::load_state(const Json& state) {
  const double scale =
      read_entry(state, "scale", codec::number({.min = Fp32::min(), .max = Fp32::max()}));
  const int64_t clean_steps = read_entry(state, "clean_steps", codec::integer(0));
  const int64_t tolerated = read_entry(state, "tolerated_overflows", codec::integer(0));
  if (!config_.is_fixed()) scale_ = static_cast<float>(std::max(scale, config_.min_scale));
  clean_steps_ = clean_steps;
  tolerated_ = tolerated;
}

}  // namespace sluice
