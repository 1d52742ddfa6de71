// The settings of objectives. No LibTorch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/data/config.h"
#include "src/generate/config.h"
#include "src/plan/layout.h"

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::objectives {

struct RewardConfig {
  enum class Kind : uint8_t { kNumber, kExact, kCommand, kFunction };

  Kind kind = Kind::kNumber;
  std::vector<std::string> command;
};

enum class ObjectiveType : uint8_t { kLm, kDpo, kGrpo };
constexpr auto enum_names(ObjectiveType /*tag*/) { return std::array{"lm", "dpo", "grpo"}; }

enum class PreferenceLoss : uint8_t { kSigmoid, kIpo };
constexpr auto enum_names(PreferenceLoss /*tag*/) { return std::array{"sigmoid", "ipo"}; }

struct ObjectiveConfig {
  ObjectiveType type = ObjectiveType::kLm;
  std::optional<double> router_loss;
  std::optional<double> given_beta;
  double mixup_alpha = 0;
  std::optional<int64_t> mixup_every;  // steps; else each epoch

  PreferenceLoss loss = PreferenceLoss::kSigmoid;
  double label_smoothing = 0;

  int64_t group_size = 8;
  int64_t updates_per_rollout = 1;
  double clip_eps = 0.2;
  RewardConfig reward;
  double reward_timeout = 300;  // seconds
  std::vector<std::string> reward_secrets;
  generate::SamplingConfig sampling;

  void declare(Fields& fields);
  void validate(int64_t global_batch, bool lora) const;

  double beta() const;
  bool has_reference() const { return beta() > 0; }
  // What the engine must hold of it.
  plan::ShadowWeights shadow_weights(bool lora) const;
  data::RecordUse record_use() const;
};

}  // namespace sluice::objectives
