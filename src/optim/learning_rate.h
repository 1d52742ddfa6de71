#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::optim {

// Three of transformers' schedules, and their like in DeepSpeed, which counts steps otherwise.
enum class LrShape : uint8_t {
  kConstant,
  kLinear,
  kCosine,
  kWarmupLr,
  kWarmupDecayLr,
  kWarmupCosineLr,
};
constexpr auto enum_names(LrShape /*tag*/) {
  return std::array{"constant", "linear", "cosine", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"};
}

enum class WarmupType : uint8_t { kLinear, kLog };
constexpr auto enum_names(WarmupType /*tag*/) { return std::array{"linear", "log"}; }

// The `schedule` section.
struct LrConfig {
  LrShape type = LrShape::kConstant;
  double warmup_steps = 0;  // below 1: a share of the run
  double min_lr = 0;
  double warmup_min_lr = 0;
  std::optional<WarmupType> warmup_type;
  std::optional<int64_t> total_steps;

  void declare(Fields& fields);
  // Throws an InputError if a floor is above `peak`, the optimizer's rate.
  void validate(double peak) const;
};

// The rate of the update that follows `updates_done` applied ones, in a run of `total_steps`.
// Equal to the schedules of transformers and of DeepSpeed's engine. So with a warm-up the first
// update has the least rate, and in DeepSpeed's the second has too.
double learning_rate(const LrConfig& config, double peak, int64_t updates_done,
                     int64_t total_steps);

}  // namespace sluice::optim
