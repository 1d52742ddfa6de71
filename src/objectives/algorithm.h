#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/json.h"
#include "src/objectives/config.h"
#include "src/runtime/model_runner.h"

namespace sluice::objectives {

// What an objective says of a step or an evaluation. The first is the loss.
using Metrics = std::vector<std::pair<std::string, double>>;

// The one of an evaluation's metrics that tells a better model.
struct Measure {
  const char* name = "loss";
  bool is_gain = false;

  double in(const Metrics& metrics) const;
  double score_of(double value) const { return is_gain ? value : -value; }  // higher is better
};

struct Evaluation {
  Metrics metrics;
  Metrics by_source;  // each one's measure, if there are several
  Measure measure;

  std::string describe(int decimals) const;  // with a line for each source
};

// "loss 0.6931, margin 0.0000", with the perplexity of a loss that has one.
std::string describe_metrics(const Metrics& metrics, int decimals);

// Asked between the batches of long work, by all ranks together. May be null.
using StopCheck = std::function<bool()>;

// What an objective.type does with the data: how a batch becomes a step, and what is said of it.
// All but measure() and save_to() is collective.
class Algorithm {
 public:
  // What lies ahead, once the state is loaded.
  struct ResumeContext {
    std::shared_ptr<const checkpoint::Checkpoint> checkpoint;  // that it came from, if any
    int64_t batches = 0;           // all that will be trained on lie below this
    std::filesystem::path output;  // where it may keep what saves a later job time
    bool may_write = false;
    StopCheck should_stop;
  };
  struct StepInput {
    int64_t batch = 0;   // as the Sampler counts
    int64_t repeat = 0;  // steps taken on it so far
    double lr = 0;
    RandomKey dropout;
  };
  struct Outcome {
    runtime::GlobalBatch batch;
    engine::StepResult result;
    Metrics metrics;
    std::vector<Json> completions;  // for completions.jsonl
  };

  virtual ~Algorithm() = default;

  // It may take long. If it is told to stop, no step may follow.
  virtual void prepare(const ResumeContext& /*context*/) {}
  virtual Outcome step(const StepInput& input) = 0;
  // On data.eval. Nothing, if it is told to stop.
  virtual std::optional<Evaluation> evaluate(const StopCheck& should_stop) = 0;
  virtual Measure measure() const { return {}; }  // as in those evaluations
  // On the first rank: adds to a checkpoint what the next step needs of this one's batch.
  virtual void save_to(const std::filesystem::path& /*folder*/) const {}
};

// Calls `visit` with each batch of data.eval, in order. False if it has stopped early.
bool for_each_evaluation_batch(
    runtime::ModelRunner& runner, const runtime::TrainingData& data, const StopCheck& should_stop,
    const std::function<void(const runtime::TrainingData::EvaluationBatch&)>& visit);

// Algorithm::evaluate(), for metrics that follow from sums over batches.
std::optional<Evaluation> evaluate_by_sums(
    runtime::ModelRunner& runner, const runtime::TrainingData& data, const StopCheck& should_stop,
    const std::function<std::vector<double>(const std::vector<int64_t>& rows)>& sums_of,
    const std::function<Metrics(const std::vector<double>& sums)>& metrics_of);

}  // namespace sluice::objectives
