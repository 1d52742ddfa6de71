#include "src/nn/layer.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "src/nn/attention.h"
#include "src/nn/experts.h"
#include "src/nn/lora_mlp.h"
#include "src/nn/mlp.h"

namespace sluice::nn {
namespace {

std::optional<Normalization> norm_of(const UnitBuilder& builder,
                                     const std::optional<NormSpec>& spec) {
  return spec ? std::optional(Normalization(builder, *spec)) : std::nullopt;
}

std::unique_ptr<Sublayer> sublayer_of(const UnitBuilder& builder, const ResidualSpec& spec,
                                      RopeTables& tables) {
  if (const auto* attention = std::get_if<AttentionSpec>(&spec.sublayer)) {
    return std::make_unique<SelfAttention>(builder, *attention, tables);
  }
  if (const auto* experts = std::get_if<ExpertsSpec>(&spec.sublayer)) {
    return std::make_unique<Experts>(builder, *experts);
  }
  const auto& mlp = std::get<MlpSpec>(spec.sublayer);
  if (LoraMlp::fits(builder, mlp)) return std::make_unique<LoraMlp>(builder, mlp);
  return std::make_unique<Mlp>(builder, mlp);
}

}  // namespace

Residual::Residual(const UnitBuilder& builder, const ResidualSpec& spec, RopeTables& tables,
                   size_t first)
    : pre_norm_(norm_of(builder, spec.pre_norm)),
      sublayer_(sublayer_of(builder, spec, tables)),
      post_norm_(norm_of(builder, spec.post_norm)),
      scale_(spec.scale),
      dropout_(spec.dropout.value_or(0)),
      dropout_name_(builder.prefix + layout().dropout_name),
      stream_(first) {}

std::vector<plan::SavedEntry> Residual::declare(int64_t stream_bytes) const {
  const SublayerLayout& own = layout();
  std::vector<plan::SavedEntry> entries = own.saved;
  if (pre_norm_ && !own.reads_input) {
    entries.insert(entries.begin(), unsaved(own.name + " input"));
    entries[1].cost = moving(2 * stream_bytes, entries[1].cost);
  } else if (pre_norm_) {
    // A norm's two forms in fp8 take as many bytes as its values would.
    entries.insert(entries.begin(), {own.name + " input", stream_bytes, true,
                                     moving(2 * stream_bytes), counted_tensors(own.takes_fp8)});
  }
  if (post_norm_) entries.push_back({own.name + " output", stream_bytes, true, own.output});
  return entries;
}

plan::Cost Residual::branch_cost(int64_t stream_bytes) const {
  return post_norm_ ? moving(2 * stream_bytes) : layout().output;
}

// A scaled gradient is a copy. A post-norm's is too, but it takes the place of the saved result.
int64_t Residual::scratch_bytes_per_token(int64_t stream_bytes) const {
  return layout().scratch_bytes_per_token + (scale_ != 1 ? stream_bytes : 0);
}

std::span<engine::SavedTensors> Residual::sublayers_entries(engine::SavedActivations& saved) const {
  return std::span(saved).subspan(stream_ + (pre_norm_ ? 2 : 1), layout().saved.size());
}

engine::SavedTensors& Residual::result(engine::SavedActivations& saved) const {
  return saved[stream_ + (pre_norm_ ? 2 : 1) + layout().saved.size()];
}

kernels::GemmOperand Residual::input(engine::SavedActivations& saved) const {
  return pre_norm_ ? operand_in(normed(saved)) : kernels::GemmOperand{stream(saved)};
}

void Residual::drop_out_and_scale(const Call& call, const at::Tensor& values) const {
  kernels::dropout(values, call.batch.dropout(dropout_name_, dropout_));
  if (scale_ != 1) values.mul_(scale_);
}

void Residual::join(const Call& call, const at::Tensor& branch, const at::Tensor& previous,
                    engine::SavedActivations& saved) const {
  if (!pre_norm_) {
    saved[stream_] = {branch.add_(previous)};
    return;
  }
  const auto [sum, output] =
      pre_norm_->forward(call, branch, previous, sublayer_->input_forms(call));
  saved[stream_] = {sum};
  normed(saved) = entry_of(output);
}

void Residual::recompute(const Call& call, engine::SavedActivations& saved) const {
  const bool needs_input = layout().reads_input || sublayers_entries(saved)[0].empty();
  if (pre_norm_ && needs_input && normed(saved).empty()) {
    normed(saved) =
        entry_of(pre_norm_->forward(call, stream(saved), {}, sublayer_->input_forms(call)).output);
  }
  sublayer_->recompute(call, input(saved), sublayers_entries(saved));
  if (pre_norm_ && !layout().reads_input) normed(saved).clear();
  if (post_norm_ && result(saved).empty()) {
    result(saved) = {sublayer_->output(call, input(saved), sublayers_entries(saved))};
  }
}

at::Tensor Residual::branch(const Call& call, engine::SavedActivations& saved) const {
  at::Tensor values = post_norm_ ? post_norm_->forward(call, result(saved)[0])
                                 : sublayer_->output(call, input(saved), sublayers_entries(saved));
  drop_out_and_scale(call, values);
  return values;
}

at::Tensor Residual::backward(const Call& call, const at::Tensor& grad_sum,
                              engine::SavedActivations& saved) const {
  at::Tensor grad = dropout_ > 0 || scale_ != 1 ? grad_sum.clone() : grad_sum;
  drop_out_and_scale(call, grad);
  if (post_norm_) grad = post_norm_->backward(call, grad, take(result(saved)));
  grad = sublayer_->backward(
      call, grad,
      pre_norm_ ? take_operand(normed(saved)) : kernels::GemmOperand{take(saved[stream_])},
      sublayers_entries(saved));
  return pre_norm_ ? pre_norm_->backward(call, grad, take(saved[stream_]), grad_sum)
                   : grad.add_(grad_sum);
}

Layer::Layer(const UnitBuilder& builder, const LayerSpec& spec, int64_t hidden,
             RopeTables& tables) {
  const int64_t stream = builder.bytes(hidden);
  plan::BlockLayout block{.name = builder.layout.units.at(builder.unit).name,
                          .output_bytes_per_token = stream,
                          .slice_tokens = kernels::kAttentionTile};

  for (const ResidualSpec& each : spec) {
    const size_t first = block.saved.size();
    block.saved.push_back(
        residuals_.empty()
            ? plan::SavedEntry{"input", stream}
            : plan::SavedEntry{"residual", stream, true,
                               moving(2 * stream, residuals_.back().branch_cost(stream))});
    const Residual& residual = residuals_.emplace_back(builder, each, tables, first);
    std::ranges::copy(residual.declare(stream), std::back_inserter(block.saved));

    // Backward runs in reverse, so the earlier sublayers have the room that this one has saved in.
    const SublayerLayout& own = residual.layout();
    for (const plan::SavedEntry& entry : own.saved)
      block.scratch_bytes_per_token -= entry.bytes_per_token;
    block.scratch_bytes_per_token =
        std::max(block.scratch_bytes_per_token, residual.scratch_bytes_per_token(stream));
    block.slice_bytes_per_token =
        std::max(block.slice_bytes_per_token,
                 (own.fixed_scratch_bytes + own.matrix_bytes) / block.slice_tokens);
    block.matrix_bytes = std::max(block.matrix_bytes, own.matrix_bytes);
    block.repeated += own.repeated;
    block.exchanged_bytes_per_token += own.exchanged_bytes_per_token;
    // Ranks differ in what they recompute, so no entry may follow from rows that have travelled.
    check(own.routed_bytes_per_token == 0 || (&each == &spec.back() && !each.post_norm),
          "experts on other ranks must come last in a layer");
    block.routed_bytes_per_token += own.routed_bytes_per_token;
    block.cached_bytes_per_token += own.cached_bytes_per_token;
    block.window = std::max(block.window, own.window);
    block.bytes_per_micro_batch += own.bytes_per_micro_batch;
  }
  block.units = builder.units();
  for (const int unit : block.units) {
    // Expanding reads and writes it, for the forward, a recomputation and the backward.
    const plan::UnitFormat& format = builder.layout.units[unit].format;
    const int64_t elements = builder.layout.units[unit].elements / builder.layout.units[unit].parts;
    if (!format.packing) continue;
    block.bytes_per_micro_batch +=
        3 * static_cast<double>(format.stored_elements(elements) + builder.bytes(elements));
  }
  block.forward = moving(3 * stream, residuals_.back().branch_cost(stream));
  for (const plan::SavedEntry& entry : block.saved) block.forward += entry.cost;
  builder.layout.blocks.push_back(std::move(block));
}

bool Layer::decodes_without_host(const at::TensorOptions& options) const {
  return std::ranges::all_of(residuals_, [&](const Residual& residual) {
    return residual.sublayer().decodes_without_host(options);
  });
}

at::Tensor Layer::forward(const Call& call, const at::Tensor& input,
                          engine::SavedActivations& saved) const {
  saved[0] = {input};
  recompute(call, saved);
  const Residual& last = residuals_.back();
  return last.branch(call, saved).add_(last.stream(saved));
}

void Layer::recompute(const Call& call, engine::SavedActivations& saved) const {
  const Residual* previous = nullptr;
  for (const Residual& residual : residuals_) {
    if (previous != nullptr && !residual.has_stream(saved)) {
      residual.join(call, previous->branch(call, saved), previous->stream(saved), saved);
    }
    residual.recompute(call, saved);
    previous = &residual;
  }
}

at::Tensor Layer::backward(const Call& call, at::Tensor grad,
                           engine::SavedActivations& saved) const {
  for (const Residual& residual : std::views::reverse(residuals_))
    grad = residual.backward(call, grad, saved);
  return grad;
}

void Layer::serve(const Call& call, bool backward) const {
  residuals_.back().sublayer().serve(call, backward);
}

}  // namespace sluice::nn
