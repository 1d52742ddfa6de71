// Sluice's own layers, which the schedule drives. layers.h declares how to make them.
#include <utility>

#include "src/runtime/layers.h"

namespace sluice::runtime {
namespace {

class NativeHeadCall final : public nn::HeadCall {
 public:
  NativeHeadCall(const nn::Head& head, const nn::Call& call, const at::Tensor& input)
      : HeadCall(call.batch), head_(head), call_(call), input_(input) {}

  at::Tensor log_probabilities(double temperature) override { return run({}, temperature); }
  at::Tensor backward(const at::Tensor& weights, double temperature) override {
    return run(weights, temperature);
  }

  at::Tensor hits() const override { return result_.hits; }
  const at::Tensor& grad_input() const { return result_.grad_input; }

 private:
  at::Tensor run(const at::Tensor& weights, double temperature) {
    result_ = head_.run(call_, input_, weights, temperature);
    return std::move(result_.log_probabilities);
  }

  const nn::Head& head_;
  const nn::Call& call_;
  const at::Tensor& input_;
  nn::Head::Result result_;
};

class NativeLayers final : public Layers {
 public:
  NativeLayers(const LoadedModel& model, Runtime& runtime)
      : model_(model), runtime_(runtime), decoder_(model.architecture, model.options) {}

  void after_loading() override {
    engine::ParameterStore& store = runtime_.store();
    for (const int unit : decoder_.units_in_fp8()) {
      runtime_.note("rounding the frozen weights");
      const at::Tensor whole = store.acquire(unit);
      decoder_.round_unit(unit, whole, frozen_scales_);
      store.write_back(unit, whole);
    }
  }

  engine::StepResult step(const RankBatch& batch, std::vector<nn::MicroBatch> parts, HeadLoss& loss,
                          const Step& settings) override {
    std::optional<nn::LoadBalance> balance;
    if (const nn::ExpertsSpec* experts = model_.architecture.experts()) {
      balance.emplace(experts->rule, std::ssize(model_.architecture.layers), batch.records,
                      model_.options.router_loss * runtime_.store().scaler().scale());
    }
    nn::DecoderPass pass(decoder_, std::move(parts), at_head(loss, &HeadLoss::backward),
                         /*adapters=*/true, frozen_scales_, balance ? &*balance : nullptr);
    engine::StepResult result = runtime_.driver().step(
        pass, batch.sweeps, {settings.lr, [&] { return loss.totals(); }, settings.apply});
    if (balance) {
      std::vector<double> totals = balance->totals();
      runtime_.world().all_reduce(totals, Reduction::kSum);
      routing_ = balance->statistics(totals);
    }
    return result;
  }

  void evaluate(const RankBatch& batch, std::vector<nn::MicroBatch> parts, HeadLoss& loss,
                bool as_reference) override {
    using Weights = engine::ScheduleDriver::Weights;
    const bool adapters = !as_reference || !model_.options.lora.starts_as_base();
    nn::DecoderPass pass(decoder_, std::move(parts), at_head(loss, &HeadLoss::evaluate), adapters,
                         frozen_scales_);
    runtime_.driver().evaluate(pass, batch.sweeps, as_reference ? Weights::kShadow : Weights::kOwn);
  }

  at::Tensor extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& cache,
                    const std::optional<Draw>& draw) override {
    std::vector<nn::MicroBatch> batch;
    if (!parts.empty()) batch.emplace_back(parts, cache, runtime_.store().device());
    at::Tensor tokens;
    nn::DecoderPass pass(decoder_, std::move(batch),
                         [&](const nn::Call& call, const at::Tensor& input) {
                           if (draw) {
                             const nn::Head& head = decoder_.head();
                             const at::Tensor logits =
                                 head.new_logits(call.layout, draw->after.size(0), call.device);
                             head.compute_logits(call, input.index_select(0, draw->after), logits);
                             tokens = head.sample(logits, draw->sampling, draw->uniform);
                           }
                           return at::Tensor();
                         });
    runtime_.driver().evaluate(pass, /*sweeps=*/1);
    return tokens;
  }

  const nn::Decoder* decoder() const override { return &decoder_; }
  std::optional<nn::RouterStatistics> routing() const override { return routing_; }

 private:
  nn::DecoderPass::AtHead at_head(HeadLoss& loss, void (HeadLoss::*work)(nn::HeadCall&)) const {
    return [this, &loss, work](const nn::Call& call, const at::Tensor& input) {
      NativeHeadCall head(decoder_.head(), call, input);
      (loss.*work)(head);
      return head.grad_input();
    };
  }

  const LoadedModel& model_;
  Runtime& runtime_;
  nn::Decoder decoder_;
  nn::WeightScales frozen_scales_;
  std::optional<nn::RouterStatistics> routing_;
};

}  // namespace

std::unique_ptr<Layers> make_native_layers(const LoadedModel& model, Runtime& runtime) {
  return std::make_unique<NativeLayers>(model, runtime);
}

}  // namespace sluice::runtime
