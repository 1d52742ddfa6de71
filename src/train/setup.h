// All that is settled before training: the model, the data and the plan. It takes no memory for the
// model and changes nothing in the output. Bad input is thrown on all ranks.
#pragma once

#include <cstdint>
#include <optional>

#include "src/plan/machine.h"
#include "src/train/model_options.h"
#include "src/train/resume.h"

namespace sluice::train {

struct Workload {
  config::Config config;  // with what the data has decided of its automatic settings
  runtime::LoadedModel model;
  runtime::TrainingData data;
  int64_t total_steps;
  // Whether the length of a row is only what the data needs, and so may change with that.
  bool rows_follow_data = false;

  const plan::ModelLayout& layout() const { return model.layout(); }
};

// The data decides the automatic length of a row and LoRA's trained tokens, so the model may come
// back laid out anew. With a `machine`, rows get no longer than fit it. Collective.
Workload open_workload(World& world, config::Config config, runtime::LoadedModel model,
                       const plan::Machine* machine = nullptr);

struct Setup : Workload {
  plan::Machine machine;
  plan::Plan plan;
};

// Where a run goes on from.
struct Resumption {
  RunRecord record;
  int64_t steps_done;
};

// A run that resumes on the same hardware keeps its batch split, where the config leaves that open
// and it still fits. Collective.
Setup set_up(World& world, Device& device, config::Config config, runtime::LoadedModel model,
             const std::optional<Resumption>& earlier = std::nullopt);

// `request` with the real lengths of the first `batches`, for that many `ranks`. Collective.
plan::PlanRequest with_data(World& world, plan::PlanRequest request, const config::Config& config,
                            const plan::ModelLayout& model, const runtime::TrainingData& data,
                            int64_t batches, int ranks);

// Turns `options.tiles_long_rows` off where that is faster for `request`'s data.
nn::DecoderOptions with_fewest_tiles(const models::Architecture& architecture,
                                     const nn::DecoderOptions& options,
                                     const plan::Machine& machine,
                                     const plan::PlanRequest& request);

// What `train`, `plan` and `prepare` must agree on.
data::CorpusContext corpus_context(const config::Config& config, const runtime::ModelSource& source,
                                   const models::Architecture& architecture,
                                   int64_t sequence_length);
// Tokenizes and reviews the data with no other ranks and no machine in mind, and returns its
// ticket. Under data.sequence_length=auto it sets the context's length.
std::string prepare_alone(const config::Config& config, const models::Architecture& architecture,
                          data::CorpusContext& context);
runtime::TrainingData in_batches(const config::Config& config, data::Corpus corpus);
int64_t steps_per_epoch(const config::Config& config, const data::Dataset& data);
int64_t count_steps(const config::Config& config, const data::Dataset& data);  // of the whole run
bool has_random_data(const config::Config& config);
// Of data.train's sources. With none, their rows are simply joined.
std::vector<double> source_weights(const config::Config& config);

}  // namespace sluice::train
