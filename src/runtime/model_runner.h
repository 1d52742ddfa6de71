#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/runtime/checkpointer.h"
#include "src/runtime/layers.h"

namespace sluice::runtime {

// A language model on a runtime: it turns rows of tokens into the engine's passes. Collective.
class ModelRunner {
 public:
  using Step = Layers::Step;

  // The first three must outlive it.
  ModelRunner(World& world, Device& device, const LoadedModel& model, const plan::Plan& plan,
              const Runtime::Settings& settings);

  // The weights that a run begins with, and the reference model.
  void load_initial();
  // The same, with a checkpoint's in the place of those that are trained.
  void load_weights(const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint);
  // And with all the rest of its state.
  void resume(const ResumePoint& point);
  // As from digest_of(). Loading model.path's weights finds it, and else they are read for it.
  const std::string& base_digest();

  GlobalBatch read(const data::Dataset& dataset, const std::vector<int64_t>& rows) const {
    return GlobalBatch::read(dataset, rows, layout(), runtime_.plan(), world());
  }
  // For the rows of the step after the one that is about to be taken. It involves no other rank.
  void read_ahead(const data::Dataset& dataset, const std::vector<int64_t>& rows);
  // The loss must multiply its gradients by loss_scale(), which is 1 unless under fp16.
  engine::StepResult step(const RankBatch& batch, HeadLoss& loss, const Step& settings);
  // Of the last step, if the model has experts.
  std::optional<nn::RouterStatistics> routing() const { return layers_->routing(); }
  // Both take as many rows as a step may have, and have no dropout. The reference model is the
  // shadow weights, or LoRA's base.
  void evaluate(const RankBatch& batch, HeadLoss& loss);
  void evaluate_reference(const RankBatch& batch, HeadLoss& loss);
  // Runs these tokens through the model, which reads and extends the cache, and returns what it has
  // drawn. There may be none. Call it within the store's compute scope.
  std::vector<int32_t> extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& cache,
                              const std::optional<Draw>& draw);
  const nn::Decoder* decoder() const { return layers_->decoder(); }  // as in Layers
  // Adds to a checkpoint what the model has beside its parameters. On the first rank.
  void add_to_checkpoint(const std::filesystem::path& folder) { layers_->save(folder); }
  // Summed over the ranks.
  std::vector<double> totals_of(const HeadLoss& loss);

  float loss_scale() const { return runtime_.store().scaler().scale(); }
  void note(std::string what) { runtime_.note(std::move(what)); }
  const LoadedModel& model() const { return model_; }
  const plan::ModelLayout& layout() const { return model_.layout(); }
  World& world() const { return runtime_.world(); }
  Runtime& runtime() { return runtime_; }
  Checkpointer& checkpointer() { return checkpointer_; }

 private:
  // What a checkpoint's weights need beside them: LoRA's base, and the reference model.
  void load_untrained(const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint);
  void after_restoring(const checkpoint::Checkpoint& checkpoint);
  std::vector<nn::MicroBatch> split(const RankBatch& batch, std::optional<RandomKey> dropout) const;

  const LoadedModel& model_;
  Runtime runtime_;
  Checkpointer checkpointer_;
  std::optional<nn::SequenceGroup> group_;  // if ranks share rows
  std::optional<nn::ExpertGroup> experts_;  // if they divide the experts
  std::optional<std::string> base_digest_;
  std::unique_ptr<Layers> layers_;
};

}  // namespace sluice::runtime
