// The settings of objectives and of generation. No LibTorch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/data/config.h"
#include "src/plan/layout.h"

namespace sluice {

class Fields;

struct SamplingConfig {
  int64_t max_new_tokens = 256;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  std::vector<int64_t> suppress_tokens;
  std::vector<int64_t> stop_tokens;  // beside the model's own

  // These have no keys. A model's generation config gives them, under transformers' meanings.
  double min_p = 0;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  int64_t min_new_tokens = 0;
  int64_t min_length = 0;
  std::optional<int64_t> max_length;
  std::vector<int64_t> begin_suppress_tokens;
  std::vector<std::vector<int64_t>> bad_words;
  std::vector<std::string> stop_strings;

  void declare(Fields& fields, const std::string& section);
  // An InputError unless the model has those tokens.
  void validate(int64_t vocabulary) const;
};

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
  SamplingConfig sampling;

  void declare(Fields& fields);
  void validate(int64_t global_batch, bool lora) const;

  double beta() const;
  bool has_reference() const { return beta() > 0; }
  // What the engine must hold of it.
  ShadowWeights reference_copy(bool lora) const;
  RecordUse record_use() const;
};

// Prompts to complete at each evaluation.
struct SamplesConfig {
  std::vector<std::string> prompts;
  bool raw = false;
  SamplingConfig sampling{.max_new_tokens = 128, .temperature = 0};

  void declare(Fields& fields);
};

}  // namespace sluice
