#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/nn/load_balance.h"
#include "src/runtime/batches.h"
#include "src/runtime/checkpointer.h"
#include "src/runtime/loaded_model.h"

namespace sluice::runtime {

// An objective's work at the head, for each micro-batch of a pass.
class HeadLoss {
 public:
  virtual ~HeadLoss() = default;

  // As Pass::finish(), in training and otherwise.
  virtual at::Tensor backward(const nn::Call& call, const at::Tensor& input) = 0;
  virtual void evaluate(const nn::Call& call, const at::Tensor& input) = 0;
  // As in StepSettings.
  virtual std::vector<double> totals() const = 0;
};

// A language model on a runtime: it turns rows of tokens into the engine's passes. Collective.
class ModelRunner {
 public:
  struct Step {
    double lr = 0;
    RandomKey dropout;
    bool apply = true;
  };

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
  // The loss must multiply its gradients by loss_scale(), which is 1 unless under fp16.
  engine::StepResult step(const RankBatch& batch, HeadLoss& loss, const Step& settings);
  // Of the last step, if the model has experts.
  const std::optional<nn::RouterStatistics>& routing() const { return routing_; }
  // Both take as many rows as a step may have, and have no dropout. The reference model is the
  // shadow weights, or LoRA's base.
  void evaluate(const RankBatch& batch, HeadLoss& loss);
  void evaluate_reference(const RankBatch& batch, HeadLoss& loss);
  // Runs these tokens through the model, which reads and extends the cache. There may be none.
  void extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& cache,
              const nn::DecoderPass::AtHead& at_head);
  // Summed over the ranks.
  std::vector<double> totals_of(const HeadLoss& loss);

  float loss_scale() const { return runtime_.store().scaler().scale(); }
  void note(std::string what) { runtime_.note(std::move(what)); }
  const LoadedModel& model() const { return model_; }
  const nn::Head& head() const { return model_.decoder->head(); }
  const plan::ModelLayout& layout() const { return model_.layout(); }
  World& world() const { return runtime_.world(); }
  Runtime& runtime() { return runtime_; }
  Checkpointer& checkpointer() { return checkpointer_; }

 private:
  // What a checkpoint's weights need beside them: LoRA's base, and the reference model.
  void load_untrained(const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint);
  void round_frozen_units();
  std::vector<nn::MicroBatch> split(const RankBatch& batch, std::optional<RandomKey> dropout) const;
  void evaluate(const RankBatch& batch, HeadLoss& loss, engine::ScheduleDriver::Weights weights);

  const LoadedModel& model_;
  Runtime runtime_;
  Checkpointer checkpointer_;
  std::optional<nn::SequenceGroup> group_;  // if ranks share rows
  std::optional<std::string> base_digest_;
  nn::WeightScales frozen_scales_;
  std::optional<nn::RouterStatistics> routing_;
};

}  // namespace sluice::runtime
