#include "src/runtime/model_runner.h"

#include <algorithm>
#include <functional>

#include "src/runtime/first_rank.h"
#include "src/runtime/libtorch.h"

namespace sluice::runtime {

ModelRunner::ModelRunner(World& world, Device& device, const LoadedModel& model,
                         const plan::Plan& plan, const Runtime::Settings& settings)
    : model_(model),
      runtime_(world, device, model.layout(), plan, settings),
      checkpointer_(runtime_) {
  world.together([&] { prepare_libtorch(device, world.threads()); });
  if (const int size = layout().sequence_parallel; size > 1) {
    group_.emplace(world.rank() % size, size,
                   std::bind_front(&engine::ParameterStore::all_to_all, &runtime_.store()));
  }
}

void ModelRunner::load_initial() {
  // Loading sees the weights as the digest takes them, unless they are packed on either side.
  const bool finds_digest = !base_digest_ && !model_.source.is_random() && !layout().packing() &&
                            !model_.weights.has_packed_tensors();
  checkpoint::WeightDigest digest;
  world().together([&] {
    runtime_.load(model_.initial_state(runtime_.device(), world().threads()),
                  optim::StatePart::kMaster, engine::Shards::Units::kAll,
                  finds_digest ? &digest : nullptr);
    if (layout().shadow != plan::ShadowWeights::kNone) runtime_.store().shards().reset_shadow();
  });
  if (finds_digest) base_digest_ = digest_of(world(), model_, digest.value());
  base_digest();
  round_frozen_units();
  kernels::release_cached_memory(
      runtime_.device());  // other streams could not use what loading took
}

void ModelRunner::round_frozen_units() {
  engine::ParameterStore& store = runtime_.store();
  const kernels::ComputeScope scope = store.compute_scope();
  for (const int unit : model_.decoder->units_in_fp8()) {
    note("rounding the frozen weights");
    const at::Tensor whole = store.acquire(unit);
    model_.decoder->round_unit(unit, whole, frozen_scales_);
    store.write_back(unit, whole);
  }
}

void ModelRunner::load_untrained(const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint) {
  const bool is_lora = model_.options.lora.enabled;
  if (is_lora)
    on_first_rank(world(), [&] { model_.require_same_quantization(checkpoint->folder()); });
  if (is_lora || layout().shadow != plan::ShadowWeights::kNone) load_initial();
  if (is_lora) {
    on_first_rank(world(), [&] {
      require_base_of(checkpoint->folder(), model_.weights, [&] { return base_digest_.value(); });
    });
  }
  if (layout().shadow == plan::ShadowWeights::kMixed &&
      Checkpointer::record_of(*checkpoint).value("has_reference", false)) {
    world().together(
        [&] { runtime_.load(model_.state_at(checkpoint), optim::StatePart::kShadow); });
  }
}

void ModelRunner::load_weights(const std::shared_ptr<const checkpoint::Checkpoint>& checkpoint) {
  load_untrained(checkpoint);
  world().together([&] {
    runtime_.load(model_.state_at(checkpoint), optim::StatePart::kMaster,
                  engine::Shards::Units::kTrained);
  });
}

void ModelRunner::resume(const ResumePoint& point) {
  load_untrained(point.checkpoint);
  checkpointer_.restore(point);
}

const std::string& ModelRunner::base_digest() {
  if (!base_digest_)
    base_digest_ = digest_of(world(), model_, std::nullopt, [this] { note("reading model.path"); });
  return *base_digest_;
}

std::vector<nn::MicroBatch> ModelRunner::split(const RankBatch& batch,
                                               std::optional<RandomKey> dropout) const {
  std::vector<int64_t> tokens(batch.rows.size());
  std::ranges::transform(batch.rows, tokens.begin(),
                         [](const data::Row& row) { return std::ssize(row.tokens); });
  const nn::MicroBatch::Setting setting{layout().row_length(), layout().sequence_length,
                                        runtime_.store().device(), dropout,
                                        group_ ? &*group_ : nullptr};
  std::vector<nn::MicroBatch> batches;
  int64_t first = 0;
  for (const int64_t count : runtime_.plan().split.cut(tokens)) {
    batches.emplace_back(std::span(batch.rows).subspan(first, count),
                         std::span(batch.places).subspan(first, count), setting);
    first += count;
  }
  return batches;
}

engine::StepResult ModelRunner::step(const RankBatch& batch, HeadLoss& loss, const Step& settings) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  std::optional<nn::LoadBalance> balance;
  if (const nn::ExpertsSpec* experts = model_.architecture.experts()) {
    balance.emplace(experts->rule, std::ssize(model_.architecture.layers), batch.records,
                    model_.options.router_loss * loss_scale());
  }
  nn::DecoderPass pass(*model_.decoder, split(batch, settings.dropout),
                       std::bind_front(&HeadLoss::backward, &loss), /*adapters=*/true,
                       frozen_scales_, balance ? &*balance : nullptr);
  engine::StepResult result = runtime_.driver().step(
      pass, batch.sweeps, {settings.lr, [&] { return loss.totals(); }, settings.apply});
  if (balance) {
    std::vector<double> totals = balance->totals();
    world().all_reduce(totals, Reduction::kSum);
    routing_ = balance->statistics(totals);
  }
  return result;
}

void ModelRunner::evaluate(const RankBatch& batch, HeadLoss& loss) {
  evaluate(batch, loss, engine::ScheduleDriver::Weights::kOwn);
}

void ModelRunner::evaluate_reference(const RankBatch& batch, HeadLoss& loss) {
  evaluate(batch, loss, engine::ScheduleDriver::Weights::kShadow);
}

void ModelRunner::evaluate(const RankBatch& batch, HeadLoss& loss,
                           engine::ScheduleDriver::Weights weights) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  const auto at_head = [&](const nn::Call& call, const at::Tensor& input) {
    loss.evaluate(call, input);
    return at::Tensor();
  };
  nn::DecoderPass pass(*model_.decoder, split(batch, std::nullopt), at_head,
                       /*adapters=*/weights == engine::ScheduleDriver::Weights::kOwn,
                       frozen_scales_);
  runtime_.driver().evaluate(pass, batch.sweeps, weights);
}

void ModelRunner::extend(std::span<const nn::Continuation> parts, nn::KeyValueCache& cache,
                         const nn::DecoderPass::AtHead& at_head) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  std::vector<nn::MicroBatch> batch;
  if (!parts.empty()) batch.emplace_back(parts, cache, runtime_.store().device());
  nn::DecoderPass pass(*model_.decoder, std::move(batch), at_head);
  runtime_.driver().evaluate(pass, /*sweeps=*/1);
}

std::vector<double> ModelRunner::totals_of(const HeadLoss& loss) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  std::vector<double> totals = loss.totals();
  world().all_reduce(totals, Reduction::kSum);
  return totals;
}

}  // namespace sluice::runtime
