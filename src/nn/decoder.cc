#include "src/nn/decoder.h"

#include <algorithm>
#include <ranges>

#include "sluice/core/text.h"
#include "src/nn/linear.h"

namespace sluice::nn {
namespace {

std::vector<std::string> projections_in(const UnitBuilder& layer) {
  std::vector<std::string> names;
  for (const plan::NamedTensor& tensor : layer.layout.units[layer.unit].tensors()) {
    if (tensor.shape.size() == 1) continue;
    const std::string name = tensor.name.substr(layer.prefix.size());
    names.push_back(name.substr(0, name.rfind(".weight")));
  }
  return names;
}

}  // namespace

Decoder::Decoder(const DecoderSpec& spec, const DecoderOptions& options)
    : options_(options),
      layout_{.precision = options.precision,
              .sequence_length = options.sequence_length,
              .sequences_per_row = options.sequences_per_row,
              .sequence_parallel = options.sequence_parallel,
              .shadow = options.shadow,
              .fp8 = options.fp8},
      embedding_(add_unit("embedding", spec.prefix), spec.embedding) {
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    UnitBuilder builder =
        add_unit(str("layer ", i), str(spec.prefix, spec.layer_list, ".", i, "."));
    if (options.lora.enabled) {
      builder.adapter_unit =
          layout_.add_unit(str("adapters ", i), {options.precision, options.state});
    }
    layers_.emplace_back(builder, spec.layers[i], spec.embedding.hidden, rope_tables_);
    if (options.lora.enabled) lora_targets_ = options.lora.resolve_targets(projections_in(builder));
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

std::vector<int64_t> DecoderPass::micro_batch_sizes() const {
  std::vector<int64_t> sizes(batches_.size());
  std::ranges::transform(batches_, sizes.begin(), &MicroBatch::size);
  return sizes;
}

at::Tensor DecoderPass::forward(const engine::BlockCall& block, const at::Tensor& input,
                                engine::SavedActivations& saved) {
  if (block.index == 0) return decoder_.embedding_.forward(call_of(block));
  return layer_of(block).forward(call_of(block), input, saved);
}

at::Tensor DecoderPass::finish(const engine::BlockCall& block, const at::Tensor& input) {
  return at_head_(call_of(block), input);
}

void DecoderPass::recompute(const engine::BlockCall& block, engine::SavedActivations& saved) {
  if (block.index > 0) layer_of(block).recompute(call_of(block), saved);
}

at::Tensor DecoderPass::backward(const engine::BlockCall& block, const at::Tensor& grad_output,
                                 engine::SavedActivations& saved) {
  if (block.index > 0) return layer_of(block).backward(call_of(block), grad_output, saved);
  decoder_.embedding_.backward(call_of(block), grad_output);
  return {};
}

}  // namespace sluice::nn
