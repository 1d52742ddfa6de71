// All of a run's settings. No LibTorch.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/json.h"
#include "sluice/core/stream.h"
#include "sluice/optim/config.h"
#include "sluice/scaler/config.h"
#include "src/checkpoint/config.h"
#include "src/checkpoint/lora_config.h"
#include "src/config/deepspeed/account.h"
#include "src/data/config.h"
#include "src/models/implementation.h"
#include "src/objectives/config.h"
#include "src/optim/learning_rate.h"
#include "src/plan/plan.h"

namespace sluice::config {

// An empty optional stands for "auto" or null, as the key's help says.

struct ModelSettings {
  std::optional<std::string> path;
  std::optional<std::string> tokenizer;
  std::optional<double> dropout;
  std::optional<formats::Packing> quantize;
  std::optional<models::Implementation> implementation;
  std::vector<std::string> freeze;
  std::vector<std::string> add_tokens;
  std::string config = "{}";  // JSON

  void declare(Fields& fields);
};

enum class Precision : uint8_t { kFp32, kBf16, kFp16, kFp8 };
constexpr auto enum_names(Precision /*tag*/) { return std::array{"fp32", "bf16", "fp16", "fp8"}; }

// Of the weights and the activations.
constexpr DType dtype_of(Precision precision) {
  return std::array{DType::kFp32, DType::kBf16, DType::kFp16, DType::kBf16}.at(
      static_cast<size_t>(precision));
}

struct TrainSettings {
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t global_batch = 32;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> micro_tokens;
  std::optional<int64_t> sweep;
  std::optional<int64_t> generation_batch;
  int64_t sequence_parallel = 1;
  std::optional<int64_t> shard_ranks;
  int64_t expert_parallel = 1;
  std::optional<DeviceKind> device;
  std::optional<Precision> precision;
  int64_t seed = 0;
  bool deterministic = false;
  std::optional<double> eval_every;  // below 1, a share of the run
  std::optional<int64_t> patience;
  std::optional<int64_t> stop_after;
  std::optional<double> max_time;  // seconds, like the next
  double timeout = 600;
  int64_t trace_steps = 0;

  void declare(Fields& fields);
};

enum class ExportedStep : uint8_t { kLast, kBest };
constexpr auto enum_names(ExportedStep /*tag*/) { return std::array{"last", "best"}; }

struct ExportSettings {
  bool at_end = true;
  ExportedStep which = ExportedStep::kLast;
  std::optional<DType> dtype;
  bool merge_lora = false;

  void declare(Fields& fields);
};

enum class Tracker : uint8_t { kWandb, kMlflow };
constexpr auto enum_names(Tracker /*tag*/) { return std::array{"wandb", "mlflow"}; }

struct TrackSettings {
  std::vector<Tracker> to;
  std::string project = "sluice";
  std::optional<std::string> name;

  void declare(Fields& fields);
};

struct Config {
  // The file unless its path is empty, then each "key=value" of `overrides`, and for the rest the
  // DeepSpeed file that they name, whose batch may depend on the `ranks`. Bad input is an
  // InputError.
  static Config load(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                     int ranks = 1);

  // Only so much of that as tells the model, which does not depend on the ranks.
  static Config load_model_settings(const std::filesystem::path& file,
                                    const std::vector<std::string>& overrides);

  // For `sluice generate`, which refuses overrides that only bear on training.
  static Config for_generating(const std::string& model, const std::vector<std::string>& overrides);

  // For a module that a Python program trains. Keys that it would not follow are refused.
  static Config for_module(const Json& settings);

  // Bound to this object's members.
  Fields fields();
  // Every setting, with "auto" left as it is. load() accepts it.
  Json to_json() const;
  // An InputError if to_json() could not be written as it is: JSON holds UTF-8 alone.
  void require_utf8() const;

  plan::PlanRequest plan_request() const;
  // Of the dataset, in one batch: under GRPO, prompts.
  int64_t rows_per_batch() const;

  std::string output = "runs/NAME";
  ModelSettings model;
  data::DataConfig data;
  TrainSettings train;
  OptimizerConfig optimizer;
  optim::LrConfig schedule;
  ScalerConfig scaler;
  MemoryConfig memory;
  checkpoint::CheckpointConfig checkpoint;
  ExportSettings exported;
  checkpoint::LoraConfig lora;
  objectives::ObjectiveConfig objective;
  generate::SamplesConfig samples;
  TrackSettings track;
  // load() turns the first into settings and the second. So a saved config needs no other file, and
  // a resumed run is compared by what the file said and not by its name.
  std::optional<std::string> deepspeed_file;
  std::optional<deepspeed::Account> deepspeed;
  bool has_objectives_lr = false;  // optimizer.lr is not the user's, but DPO's or GRPO's default
};

}  // namespace sluice::config
