#include "src/nn/decoder.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "sluice/core/text.h"
#include "src/checkpoint/tensor_map.h"
#include "src/nn/linear.h"

namespace sluice::nn {
namespace {

// Those that can have adapters, each once.
std::vector<std::string> projections_in(const DecoderSpec& spec) {
  std::set<std::string> names;
  const auto add = [&](const LinearSpec& first, const LinearSpec& second) {
    for (const LinearSpec* linear : {&first, &second}) {
      for (const Projection& projection : linear->outputs) names.insert(projection.name);
    }
  };
  for (const ResidualSpec& residual : std::views::join(spec.layers)) {
    if (const auto* attention = std::get_if<AttentionSpec>(&residual.sublayer)) {
      add(attention->input, attention->output);
    } else if (const auto* mlp = std::get_if<MlpSpec>(&residual.sublayer)) {
      add(mlp->up, mlp->down);
    } else {
      const auto& experts = std::get<ExpertsSpec>(residual.sublayer);
      names.insert({str(experts.block, checkpoint::kExpertsUp),
                    str(experts.block, checkpoint::kExpertsDown)});
      if (experts.shared) add(experts.shared->up, experts.shared->down);
    }
  }
  return {names.begin(), names.end()};
}

// A tied head is the embedding, so what is asked of it holds for that.
DecoderOptions with_tie(const DecoderSpec& spec, DecoderOptions options) {
  if (!spec.head.tied) return options;
  const std::string embedding = spec.prefix + spec.embedding.name;
  if (options.freezes(checkpoint::kHeadName)) options.frozen.push_back(embedding);
  if (options.lora.trains_whole(checkpoint::module_of(checkpoint::kHeadName)))
    options.lora.train_also.push_back(embedding);
  return options;
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, const DecoderOptions& options)
    : options_(with_tie(spec, options)),
      layout_{.precision = options.precision,
              .sequence_length = options.sequence_length,
              .sequences_per_row = options.sequences_per_row,
              .sequence_parallel = options.sequence_parallel,
              .expert_parallel = options.expert_parallel,
              .shadow = options.shadow,
              .fp8 = options.fp8},
      embedding_(add_unit("embedding", spec.prefix), spec.embedding) {
  if (options.lora.enabled) lora_targets_ = options.lora.resolve_targets(projections_in(spec));
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    UnitBuilder builder =
        add_unit(str("layer ", i), str(spec.prefix, spec.layer_list, ".", i, "."));
    builder.layer = narrow<int>(i);
    layers_.emplace_back(builder, spec.layers[i], spec.embedding.hidden, rope_tables_);
    if (options.stores_fp8) units_in_fp8_.push_back(builder.unit);
  }
  head_.emplace(add_unit("head", spec.prefix), spec.head, spec.embedding, embedding_.matrix());
  for (const RopeTable& table : std::views::values(rope_tables_))
    layout_.constant_bytes += table.bytes();
  for (const int unit : units_in_fp8_) {
    // The whole unit and its two forms. The CPU also widens it.
    const int64_t copies = options.device == DeviceKind::kCpu ? 4 : 2;
    layout_.loading_bytes = std::max(
        layout_.loading_bytes, copies * layout_.units[unit].elements * size_of(options.precision));
  }
}

UnitBuilder Decoder::add_unit(const std::string& name, const std::string& prefix) {
  const plan::UnitFormat format{options_.precision,
                                options_.lora.enabled ? std::nullopt : options_.state};
  return {layout_, options_, layout_.add_unit(name, format), prefix};
}

void Decoder::round_unit(int unit, const at::Tensor& whole, WeightScales& scales) const {
  for (plan::ParameterId id{unit}; id.index < std::ssize(layout_.units[unit].parameters);
       ++id.index) {
    const plan::Parameter& parameter = layout_.at(id);
    if (parameter.shape.size() == 1) continue;
    scales[id] =
        store_in_fp8(whole.narrow(0, parameter.offset, parameter.elements()).view(parameter.shape));
  }
}

bool Decoder::outgrows_cache_at(int64_t length) const {
  return std::ranges::any_of(std::views::values(rope_tables_), [length](const RopeTable& table) {
    return table.switch_length() > 0 && length == table.switch_length() + 1;
  });
}

bool Decoder::decodes_without_host(at::Device device) const {
  const auto options = at::TensorOptions(kernels::scalar_type(options_.precision)).device(device);
  return std::ranges::all_of(
      layers_, [&](const Layer& layer) { return layer.decodes_without_host(options); });
}

std::vector<int64_t> DecoderPass::micro_batch_sizes() const {
  std::vector<int64_t> sizes(batches_.size());
  std::ranges::transform(batches_, sizes.begin(), &MicroBatch::size);
  return sizes;
}

at::Tensor DecoderPass::forward(const engine::BlockCall& block, const at::Tensor& input,
                                engine::SavedActivations& saved) {
  if (is_idle(block)) return serve(block, /*backward=*/false);
  if (block.index == 0) return decoder_.embedding_.forward(call_of(block));
  return layer_of(block).forward(call_of(block), input, saved);
}

at::Tensor DecoderPass::finish(const engine::BlockCall& block, const at::Tensor& input) {
  return is_idle(block) ? at::Tensor() : at_head_(call_of(block), input);
}

void DecoderPass::recompute(const engine::BlockCall& block, engine::SavedActivations& saved) {
  Call again = call_of(block);
  again.balance = nullptr;  // it has counted these tokens
  if (block.index > 0 && !is_idle(block)) layer_of(block).recompute(again, saved);
}

at::Tensor DecoderPass::backward(const engine::BlockCall& block, const at::Tensor& grad_output,
                                 engine::SavedActivations& saved) {
  if (is_idle(block)) return serve(block, /*backward=*/true);
  if (block.index > 0) return layer_of(block).backward(call_of(block), grad_output, saved);
  decoder_.embedding_.backward(call_of(block), grad_output);
  return {};
}

at::Tensor DecoderPass::serve(const engine::BlockCall& block, bool backward) {
  if (block.index > 0) layer_of(block).serve(call_of(block), backward);
  return {};
}

}  // namespace sluice::nn
