#include "src/nn/lora_mlp.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/cat.h>

#include "src/nn/mlp.h"

namespace sluice::nn {

bool LoraMlp::fits(const UnitBuilder& builder, const MlpSpec& spec) {
  const auto is_adapted = [&](const LinearSpec& linear) {
    return !linear.bias && std::ranges::all_of(linear.outputs, [&](const Projection& projection) {
      return LoraAdapters::adapts(builder, projection);
    });
  };
  return kernels::is_gated(spec.activation) && spec.up.outputs.size() == 2 && is_adapted(spec.up) &&
         is_adapted(spec.down) && builder.options.lora.rank <= kernels::kMaxFusedRank &&
         Mlp::tile_for(builder) == 0;
}

LoraMlp::LoraMlp(const UnitBuilder& builder, const MlpSpec& spec)
    : kind_(spec.activation),
      up_(builder, spec.up),
      down_(builder, spec.down),
      layout_(declare(builder, spec.down.inputs)) {}

SublayerLayout LoraMlp::declare(const UnitBuilder& builder, int64_t width) const {
  const int64_t expanded = builder.bytes(2 * width);
  const int64_t activated = builder.bytes(width);
  const kernels::LoraActivationScratch sums =
      builder.runs_references()
          ? kernels::LoraActivationScratch{builder.reference_bytes(3 * width)}
          : kernels::lora_activation_scratch(width, builder.options.lora.rank);
  plan::Cost output = moving(expanded + activated, down_.frozen_cost());
  output.flops += up_.adapters().cost().flops + down_.adapters().cost().flops;
  return {.name = "mlp",
          .dropout_name = "mlp",
          .saved = {{"expanded", expanded, true, up_.frozen_cost()}},
          .output = output,
          .scratch_bytes_per_token =
              expanded + activated + sums.bytes_per_token + up_.scratch_bytes_per_token(),
          .fixed_scratch_bytes = sums.fixed_bytes,
          .matrix_bytes = up_.matrix_bytes()};
}

kernels::LoraActivation LoraMlp::activation(const Call& call, const at::Tensor& narrow) const {
  const LoraAdapters& first = up_.adapters();
  const LoraAdapters& last = down_.adapters();
  const at::Tensor matrices = at::cat({call.weight(first.up(0)), call.weight(first.up(1)),
                                       call.weight(last.down()).t().contiguous()},
                                      1)
                                  .unflatten(1, {3, -1});
  return {kind_, narrow.unflatten(1, {-1, matrices.size(2)}), matrices, last.mask(call)};
}

void LoraMlp::recompute(const Call& call, const kernels::GemmOperand& input,
                        std::span<engine::SavedTensors> saved) const {
  if (saved[0].empty()) saved[0] = {up_.frozen_forward(call, input.values)};
}

at::Tensor LoraMlp::output(const Call& call, const kernels::GemmOperand& input,
                           std::span<engine::SavedTensors> saved) const {
  const LoraAdapters& first = up_.adapters();
  const LoraAdapters& last = down_.adapters();
  const auto [activated, product] = kernels::activation_forward(
      activation(call, first.narrow(call, first.dropped(call, input.values))), saved[0][0]);
  return down_.frozen_forward(
      call, activated, last.widen(call, product.mul_(last.scale(call)).to(activated.dtype())));
}

at::Tensor LoraMlp::backward(const Call& call, const at::Tensor& grad_output,
                             kernels::GemmOperand input,
                             std::span<engine::SavedTensors> saved) const {
  const LoraAdapters& first = up_.adapters();
  const LoraAdapters& last = down_.adapters();
  const at::Tensor seen = first.dropped(call, std::exchange(input, {}).values);
  const at::Tensor narrow =
      at::cat({first.narrow(call, seen), last.grad_narrow(call, grad_output)}, 1);
  const auto [grad_expanded, by_token, by_column] = kernels::activation_backward(
      activation(call, narrow), down_.frozen_backward(call, grad_output), take(saved[0]));

  call.gradient(first.up(0)).add_(by_column.select(1, 0));
  call.gradient(first.up(1)).add_(by_column.select(1, 1));
  call.gradient(last.down()).add_(by_column.select(1, 2).t());
  // The gradients of the first two narrow products, and then the last product itself.
  const at::Tensor thin = by_token.mul_(first.scale(call)).to(seen.dtype());
  const at::Tensor grad_narrow = thin.narrow(1, 0, 2).flatten(1);
  last.add_up_gradients(call, grad_output, thin.select(1, 2));
  first.add_down_gradient(call, grad_narrow, seen);
  return up_.frozen_backward(call, grad_expanded, first.backward_input(call, grad_narrow));
}

}  // namespace sluice::nn
