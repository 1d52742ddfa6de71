#include "src/model/mlp.h"

#include <utility>
#include <vector>

namespace sluice {
namespace {

std::vector<Projection> expansions_of(const Architecture& model) {
  if (model.family == Family::kGpt2) return {{"mlp.c_fc", model.feed_forward}};
  return {{"mlp.gate_proj", model.feed_forward}, {"mlp.up_proj", model.feed_forward}};
}

// A tile is large enough for a GEMM's full speed. Up to four of them, recomputing is not worth it.
int64_t tile_for(const ModelLayout& layout, DeviceKind device) {
  const int64_t tile = device == DeviceKind::kCuda ? 8192 : 1024;
  return layout.tokens_held(1) > 4 * tile ? tile : 0;
}

}  // namespace

Mlp::Mlp(const UnitBuilder& builder, const ModelOptions& options, float down_deviation)
    : activation_(builder.architecture.activation),
      up_(builder, builder.architecture.hidden, expansions_of(builder.architecture),
          builder.architecture.mlp_bias, builder.architecture.initial_deviation),
      down_(builder, builder.architecture.feed_forward,
            {{builder.architecture.family == Family::kGpt2 ? "mlp.c_proj" : "mlp.down_proj",
              builder.architecture.hidden}},
            builder.architecture.mlp_bias, down_deviation),
      tile_(tile_for(builder.layout, options.device)) {}

GemmOperand Mlp::activate(const BlockCall& call, const at::Tensor& expanded) const {
  return kernels::activation_forward(activation_, expanded, down_.input_forms(call));
}

at::Tensor Mlp::backward(const BlockCall& call, const at::Tensor& grad_output, Saved saved) const {
  at::Tensor grad_activated = down_.backward(call, {grad_output}, std::move(saved.activated));
  const GemmOperand grad_expanded =
      kernels::activation_backward(activation_, std::exchange(grad_activated, {}),
                                   std::exchange(saved.expanded, {}), up_.gradient_forms());
  return up_.backward(call, grad_expanded, std::move(saved.input));
}

// Joins the results of `work(the tile's call, a function that cuts the tile from a tensor)`.
template <class Work>
at::Tensor Mlp::by_tiles(const BlockCall& call, const at::Tensor& input, Work work) const {
  at::Tensor result = input.new_empty(input.sizes());
  for (int64_t first = 0; first < input.size(0); first += tile_) {
    const auto cut = [&](const at::Tensor& all) { return all.slice(0, first, first + tile_); };
    const MicroBatch tokens = call.batch.slice(first, tile_);
    cut(result).copy_(work(call.on(tokens), cut));
  }
  return result;
}

at::Tensor Mlp::forward_by_tiles(const BlockCall& call, const at::Tensor& input) const {
  return by_tiles(call, input, [&](const BlockCall& tile, const auto& cut) {
    return contract(tile, activate(tile, expand(tile, {cut(input)})));
  });
}

at::Tensor Mlp::backward_by_tiles(const BlockCall& call, const at::Tensor& grad_output,
                                  const at::Tensor& input) const {
  return by_tiles(call, input, [&](const BlockCall& tile, const auto& cut) {
    Saved saved{.input = {cut(input)}};
    saved.expanded = expand(tile, saved.input);
    saved.activated = activate(tile, saved.expanded);
    return backward(tile, cut(grad_output), std::move(saved));
  });
}

}  // namespace sluice
