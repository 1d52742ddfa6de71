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
  layers_ = model.architecture.transformers
                ? make_transformers_layers(model, runtime_, settings.memory)
                : make_native_layers(model, runtime_);
  if (const int size = layout().sequence_parallel; size > 1) {
    group_.emplace(world.rank() % size, size,
                   std::bind_front(&engine::ParameterStore::all_to_all, &runtime_.store()));
  }
  if (const int size = layout().expert_parallel; size > 1) {
    experts_ = {plan.mesh.part_of(world.rank()), size,
                std::bind_front(&engine::ParameterStore::exchange, &runtime_.store())};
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
  {
    const kernels::ComputeScope scope = runtime_.store().compute_scope();
    layers_->after_loading();
  }
  kernels::release_cached_memory(
      runtime_.device());  // other streams could not use what loading took
}

void ModelRunner::after_restoring(const checkpoint::Checkpoint& checkpoint) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  layers_->after_restoring(checkpoint.folder());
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
  after_restoring(*checkpoint);
}

void ModelRunner::resume(const ResumePoint& point) {
  load_untrained(point.checkpoint);
  checkpointer_.restore(point);
  after_restoring(*point.checkpoint);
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
  const nn::MicroBatch::Setting setting{
      layout().row_length(),       layout().sequence_length,
      runtime_.store().device(),   dropout,
      group_ ? &*group_ : nullptr, experts_ ? &*experts_ : nullptr};
  std::vector<nn::MicroBatch> batches;
  int64_t first = 0;
  for (const int64_t count : runtime_.plan().split.cut(tokens)) {
    batches.emplace_back(std::span(batch.rows).subspan(first, count),
                         std::span(batch.places).subspan(first, count), setting);
    first += count;
  }
  if (!experts_) return batches;
  auto most = static_cast<double>(batches.size());
  world().all_reduce({&most, 1}, Reduction::kMax);
  batches.resize(static_cast<size_t>(most), nn::MicroBatch(*experts_));
  return batches;
}

void ModelRunner::read_ahead(const data::Dataset& dataset, const std::vector<int64_t>& rows) {
  if (!model_.architecture.takes_images) return;
  const Division division(dataset, rows, plan::FlopCounter(layout()), world().size(),
                          runtime_.plan().data.most_rows);
  std::vector<std::string> attachments;
  for (const int64_t place : division.parts[world().rank()].places) {
    data::Row row = dataset.row(rows[place]);
    for (auto& [segment, text] : row.attachments) attachments.push_back(std::move(text));
  }
  layers_->read_ahead(attachments);
}

engine::StepResult ModelRunner::step(const RankBatch& batch, HeadLoss& loss, const Step& settings) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  return layers_->step(batch, split(batch, settings.dropout), loss, settings);
}

void ModelRunner::evaluate(const RankBatch& batch, HeadLoss& loss) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  layers_->evaluate(batch, split(batch, std::nullopt), loss, /*as_reference=*/false);
}

void ModelRunner::evaluate_reference(const RankBatch& batch, HeadLoss& loss) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  layers_->evaluate(batch, split(batch, std::nullopt), loss, /*as_reference=*/true);
}

std::vector<int32_t> ModelRunner::extend(std::span<const nn::Continuation> parts,
                                         nn::KeyValueCache& cache,
                                         const std::optional<Draw>& draw) {
  const at::Tensor tokens = layers_->extend(parts, cache, draw);
  return draw ? kernels::download<int32_t>(tokens) : std::vector<int32_t>();
}

std::vector<double> ModelRunner::totals_of(const HeadLoss& loss) {
  const kernels::ComputeScope scope = runtime_.store().compute_scope();
  std::vector<double> totals = loss.totals();
  world().all_reduce(totals, Reduction::kSum);
  return totals;
}

}  // namespace sluice::runtime
