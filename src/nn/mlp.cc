#include "src/nn/mlp.h"

#include <algorithm>
#include <utility>

namespace sluice::nn {

// A tile is large enough for a GEMM's full speed. Up to four of them, recomputing is not worth it.
int64_t Mlp::tile_for(const UnitBuilder& builder) {
  const int64_t tile = builder.options.device == DeviceKind::kCuda ? 8192 : 1024;
  const int64_t held = ceil_div(builder.layout.row_length(), builder.layout.sequence_parallel);
  return builder.options.tiles_long_rows && held > 4 * tile ? tile : 0;
}

Mlp::Mlp(const UnitBuilder& builder, const MlpSpec& spec)
    : activation_(spec.activation),
      up_(builder, spec.up),
      down_(builder, spec.down),
      tile_(tile_for(builder)),
      layout_(declare(builder, spec.down.inputs)) {
  builder.layout.tile_tokens = tile_;
}

SublayerLayout Mlp::declare(const UnitBuilder& builder, int64_t width) const {
  const int64_t expanded_width = width * kernels::inputs_per_output(activation_);
  const int64_t expanded = builder.bytes(expanded_width);
  const int64_t activated = builder.bytes(width);
  const plan::Cost activation = moving(expanded + activated);
  // Backward peaks in the activation, where a gradient has taken the place of its result.
  const int64_t peak = (2 * expanded) + activated + builder.reference_bytes(expanded_width) +
                       std::max(up_.scratch_bytes_per_token(), down_.scratch_bytes_per_token());

  SublayerLayout layout{.name = "mlp",
                        .dropout_name = "mlp",
                        .output = down_.cost(),
                        .fixed_scratch_bytes = tile_ * peak,
                        .matrix_bytes = up_.matrix_bytes()};
  if (tile_ > 0) {  // each tile is cut from values, and rounded by itself
    layout.repeated = up_.cost();
    layout.repeated += activation;
    layout.output += layout.repeated;
    return layout;
  }
  layout.takes_fp8 = up_.takes_fp8();
  layout.reads_input = up_.reads_input();
  layout.saved = {{"expanded", expanded, true, up_.cost()}, unsaved("activated")};
  if (down_.reads_input()) {
    layout.saved[kActivated] = {"activated", layout.takes_fp8 ? width : activated, true, activation,
                                counted_tensors(layout.takes_fp8)};
  } else {
    layout.output += activation;
  }
  layout.scratch_bytes_per_token = peak - expanded - layout.saved[kActivated].bytes_per_token;
  return layout;
}

kernels::GemmOperand Mlp::activate(const Call& call, const at::Tensor& expanded) const {
  return kernels::activation_forward(activation_, expanded, down_.input_forms(call));
}

// Joins the results of `work(the tile's call, a function that cuts the tile from a tensor)`.
template <class Work>
at::Tensor Mlp::by_tiles(const Call& call, const at::Tensor& input, Work work) const {
  at::Tensor result = input.new_empty(input.sizes());
  for (int64_t first = 0; first < input.size(0); first += tile_) {
    const auto cut = [&](const at::Tensor& all) { return all.slice(0, first, first + tile_); };
    const MicroBatch tokens = call.batch.slice(first, tile_);
    cut(result).copy_(work(call.on(tokens), cut));
  }
  return result;
}

void Mlp::recompute(const Call& call, const kernels::GemmOperand& input,
                    std::span<engine::SavedTensors> saved) const {
  if (tile_ > 0) return;
  if (saved[kExpanded].empty()) saved[kExpanded] = {up_.forward(call, input)};
  if (saved[kActivated].empty() && down_.reads_input())
    saved[kActivated] = entry_of(activate(call, saved[kExpanded][0]));
}

at::Tensor Mlp::output(const Call& call, const kernels::GemmOperand& input,
                       std::span<engine::SavedTensors> saved) const {
  if (tile_ > 0) {
    return by_tiles(call, input.values, [&](const Call& tile, const auto& cut) {
      return down_.forward(tile, activate(tile, up_.forward(tile, {cut(input.values)})));
    });
  }
  // In fp8, backward reads only the transpose. So the other form is not kept, and is made again if
  // the output is.
  kernels::GemmOperand activated = take_operand(saved[kActivated]);
  if (!activated.values.defined() && !activated.fp8.defined()) {
    activated = activate(call, saved[kExpanded][0]);
  }
  at::Tensor result = down_.forward(call, activated);
  activated.fp8.reset();
  if (down_.reads_input()) saved[kActivated] = entry_of(activated);
  return result;
}

at::Tensor Mlp::backward(const Call& call, const at::Tensor& grad_output,
                         kernels::GemmOperand input, std::span<engine::SavedTensors> saved) const {
  if (tile_ == 0) {
    return backward_from(call, grad_output, std::move(input), take(saved[kExpanded]),
                         take_operand(saved[kActivated]));
  }
  return by_tiles(call, input.values, [&](const Call& tile, const auto& cut) {
    at::Tensor expanded = up_.forward(tile, {cut(input.values)});
    kernels::GemmOperand activated = activate(tile, expanded);
    return backward_from(tile, cut(grad_output), {cut(input.values)}, std::move(expanded),
                         std::move(activated));
  });
}

at::Tensor Mlp::backward_from(const Call& call, const at::Tensor& grad_output,
                              kernels::GemmOperand input, at::Tensor expanded,
                              kernels::GemmOperand activated) const {
  at::Tensor grad_activated = down_.backward(call, {grad_output}, std::move(activated));
  const kernels::GemmOperand grad_expanded =
      kernels::activation_backward(activation_, std::exchange(grad_activated, {}),
                                   std::exchange(expanded, {}), up_.gradient_forms());
  return up_.backward(call, grad_expanded, std::move(input));
}

}  // namespace sluice::nn
