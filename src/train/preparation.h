#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/dist/world.h"
#include "src/checkpoint/initial_state.h"
#include "src/checkpoint/model_writer.h"
#include "src/data/corpus.h"
#include "src/data/prompting.h"
#include "src/data/sampler.h"
#include "src/plan/machine.h"
#include "src/plan/plan.h"
#include "src/train/model_source.h"

namespace sluice {

struct Model;

// All that is settled before training: the device, the model, the plan and the data. It takes no
// memory for the model and changes nothing in the output. Each step is collective, and throws any
// bad input that it finds on all ranks.
class Preparation {
 public:
  // Opens the device, and reads the model's description. A checkpoint that has been verified
  // already stands in for model.path, unless that is the reference model. Under LoRA it stands in
  // for the `lora` settings.
  Preparation(World& job, Config& settings,
              const std::shared_ptr<const Checkpoint>& verified = nullptr);
  ~Preparation();

  enum class Use : uint8_t { kTraining, kGenerating };
  void build_model(Use use = Use::kTraining);
  // `earlier` is the batch split to keep, where the config leaves that open and it still fits.
  void choose_plan(const std::optional<BatchSplit>& earlier = std::nullopt);
  void plan_for(const PlanRequest& request);
  // Once; later calls do nothing. The data decides the automatic length of a row and LoRA's trained
  // tokens, so it may make the model and the plan again.
  void open_data();
  // Sets `base_digest`, from this rank's `part` of it or else by reading the weights. Once.
  void identify_base(std::optional<uint64_t> part, const Progress& progress = {});

  // Says what will be trained, on what, and in how much memory.
  void announce(int64_t steps_done) const;
  std::string describe_weights() const;

  // A PromptRequest's prompts as ids, with the model's own end tokens among the rest.
  Prompting tokenize(const Json& prompts, bool as_chat) const;
  bool has_chat_template() const;

  // What to load: a checkpoint's state, or with none the first.
  InitialState state_at(const std::shared_ptr<const Checkpoint>& checkpoint) const;

  const ModelLayout& layout() const;
  bool has_random_data() const;

  World& world;
  Config& config;  // choose_plan() may relax what a DeepSpeed file has set
  std::unique_ptr<Device> device;
  ModelSource source;
  ModelOrigin origin;  // on the first rank
  Architecture architecture;
  std::unique_ptr<Model> model;
  std::optional<InitialState> weights;     // model.path's
  std::optional<std::string> base_digest;  // their WeightDigest in hex; empty if they are random
  std::optional<AdapterConfig> adapter;    // under LoRA

  Machine machine;
  Plan plan;

  Corpus corpus;
  std::string dropped;  // on the first rank: the content of dropped.jsonl
  std::optional<Sampler> sampler;
  int64_t total_steps = 0;

 private:
  void make_model();
  void make_plan_again();
  void lengthen_rows(int64_t wanted);
  int64_t longest_row_that_fits(int64_t fits, int64_t too_long) const;
  void choose_trained_tokens();
  std::vector<int64_t> end_tokens() const;  // the model's own; on the first rank

  ModelOptions options_;
  bool has_plan_ = false;
  std::optional<BatchSplit> earlier_split_;
  std::shared_ptr<const Checkpoint> stand_in_;  // for model.path
};

}  // namespace sluice
