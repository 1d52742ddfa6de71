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

// One of objective.reward.
struct RewardConfig {
  // kProgram is the function of the program that runs Sluice, in C++ or Python.
  enum class Kind : uint8_t { kNumber, kExact, kCommand, kFunction, kProgram };

  Kind kind = Kind::kNumber;
  std::vector<std::string> command;
  std::string function;  // FILE.py:NAME or MODULE:NAME
  double weight = 1;
  std::optional<std::string> name;
};

enum class ObjectiveType : uint8_t { kLm, kDpo, kGrpo };
constexpr auto enum_names(ObjectiveType /*tag*/) { return std::array{"lm", "dpo", "grpo"}; }

// Those of preferences come before those of rewards.
enum class Loss : uint8_t { kSigmoid, kIpo, kKto, kOrpo, kSimpo, kDapo, kDrGrpo, kGspo };
constexpr auto enum_names(Loss /*tag*/) {
  return std::array{"sigmoid", "ipo", "kto", "orpo", "simpo", "dapo", "dr_grpo", "gspo"};
}

struct ObjectiveConfig {
  ObjectiveType type = ObjectiveType::kLm;
  std::optional<double> router_loss;
  std::optional<Loss> given_loss;
  std::optional<double> given_beta;
  double mixup_alpha = 0;
  std::optional<int64_t> mixup_every;  // steps; else each epoch

  double label_smoothing = 0;
  double simpo_gamma = 0.5;
  double desirable_weight = 1;
  double undesirable_weight = 1;

  int64_t group_size = 8;
  int64_t updates_per_rollout = 1;
  double clip_eps = 0.2;
  std::optional<double> clip_eps_high;
  std::optional<bool> scale_rewards;
  std::vector<RewardConfig> rewards{1};
  double reward_timeout = 300;  // seconds
  std::vector<std::string> reward_secrets;
  int64_t log_completions = 8;
  generate::SamplingConfig sampling;

  void declare(Fields& fields);
  // `is_base_reference` is LoraConfig::starts_as_base(), here and below.
  void validate(int64_t global_batch, bool is_base_reference) const;

  Loss loss() const;
  double beta() const;
  bool has_reference() const;
  bool scales_rewards() const { return scale_rewards.value_or(loss() != Loss::kDrGrpo); }
  bool has_reward(RewardConfig::Kind kind) const;
  // What each of `rewards` is logged as. No two are the same.
  std::vector<std::string> reward_names() const;
  // What the engine must hold of the reference model.
  plan::ShadowWeights shadow_weights(bool is_base_reference) const;
  data::RecordUse record_use() const;
  // Whether what a step runs is made as the run goes, so that the data's lengths do not bound it.
  bool makes_rows() const { return type == ObjectiveType::kGrpo || loss() == Loss::kKto; }
};

}  // namespace sluice::objectives
