// transformers' own layers, which hooks drive. layers.h declares how to make them.
#include <algorithm>
#include <functional>
#include <utility>

#include "src/models/transformers_model.h"
#include "src/runtime/layers.h"

namespace sluice::runtime {
namespace {

using Attached = models::TransformersModel::Attached;

class TransformersLayers final : public Layers {
 public:
  TransformersLayers(const LoadedModel& model, Runtime& runtime, const MemoryConfig& memory)
      : runtime_(runtime),
        hooks_(*runtime.hooks()),
        starts_as_base_(model.options.lora.starts_as_base()) {
    const models::TransformersModel& source = *model.architecture.transformers;
    runtime.world().together([&] {
      modules_ =
          source.attach(hooks_, source.tuning_for(model.options),
                        model.architecture.transformers_dropout, model.source.tokenizer, memory);
    });
    const plan::ModelLayout& layout = runtime.layout();
    for (const int unit : layout.trained_units()) {
      for (int index = 0; index < std::ssize(layout.units[unit].parameters); ++index) {
        group_.parameters.push_back({unit, index});
      }
    }
    group_.config = runtime.store().optimizer();
  }

  // Its gathers must not come between another rank's, so a refusal waits until all have finished.
  void after_loading() override {
    std::exception_ptr refusal;
    try {
      modules_->examine();
    } catch (const InputError&) {
      refusal = std::current_exception();
    }
    hooks_.meet("the end of loading");
    runtime_.world().together([&] {
      if (refusal) std::rethrow_exception(refusal);
    });
  }

  void after_restoring(const std::filesystem::path& checkpoint) override {
    runtime_.world().together([&] { modules_->load_buffers(checkpoint); });
    after_loading();
  }

  void save(const std::filesystem::path& folder) override { modules_->save_buffers(folder); }

  void read_ahead(const std::vector<std::string>& attachments) override {
    modules_->read_ahead(attachments);
  }

  engine::StepResult step(const RankBatch& /*batch*/, std::vector<nn::MicroBatch> parts,
                          HeadLoss& loss, const Step& settings) override {
    run_sweeps(parts, Attached::Mode::kTraining, settings.dropout,
               std::bind_front(&HeadLoss::backward, &loss));
    group_.config.lr = settings.lr;
    return hooks_.step({&group_, 1}, {settings.lr, [&] { return loss.totals(); }, settings.apply});
  }

  void evaluate(const RankBatch& /*batch*/, std::vector<nn::MicroBatch> parts, HeadLoss& loss,
                bool as_reference) override {
    hooks_.use_shadow_weights(as_reference);
    run_sweeps(parts,
               as_reference && starts_as_base_ ? Attached::Mode::kWithoutAdapters
                                               : Attached::Mode::kEvaluating,
               RandomKey(), std::bind_front(&HeadLoss::evaluate, &loss));
    hooks_.use_shadow_weights(false);
  }

  // Each of transformers' models has its own kind of cache, so the modules keep that.
  at::Tensor extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& /*cache*/,
                    const std::optional<Draw>& draw) override {
    const at::Tensor logits = modules_->extend(parts);
    hooks_.meet("the end of a pass");
    return draw ? kernels::sample(logits, draw->sampling, draw->uniform) : at::Tensor();
  }

 private:
  void run_sweeps(std::span<const nn::MicroBatch> parts, Attached::Mode mode, RandomKey key,
                  const Attached::AtHead& at_head) {
    const size_t sweep = runtime_.plan().split.sweep;
    for (size_t first = 0; first < parts.size(); first += sweep) {
      modules_->sweep(parts.subspan(first, std::min(sweep, parts.size() - first)), mode,
                      key.bits(parts[first].places[0]), at_head);
    }
  }

  Runtime& runtime_;
  engine::HookDriver& hooks_;
  bool starts_as_base_;
  std::unique_ptr<Attached> modules_;
  engine::HookDriver::Group group_;
};

}  // namespace

std::unique_ptr<Layers> make_transformers_layers(const LoadedModel& model, Runtime& runtime,
                                                 const MemoryConfig& memory) {
  return std::make_unique<TransformersLayers>(model, runtime, memory);
}

}  // namespace sluice::runtime
