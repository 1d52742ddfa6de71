#include "src/nn/experts.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sluice::nn {
namespace {

// Each micro-batch adds to the whole gradient of every expert, or expands every one. With this many
// rows for the mean expert, that is a small part of its time, and the GEMMs are at their full rate.
int64_t ample_tokens_for(const kernels::RoutingRule& rule) {
  constexpr int64_t kRows = 2048;
  constexpr uint64_t kMostTokens = 65536;
  return narrow<int64_t>(
      std::min(std::bit_floor(narrow<uint64_t>(kRows * rule.experts / rule.chosen)), kMostTokens));
}

}  // namespace

Experts::Experts(const UnitBuilder& builder, const ExpertsSpec& spec)
    : gating_(spec.gating),
      router_(builder, spec),
      up_(builder, spec, GroupedLinear::Which::kUp),
      down_(builder, spec, GroupedLinear::Which::kDown) {
  if (spec.shared) shared_.emplace(builder, *spec.shared);
  if (spec.shared_gate) {
    shared_gate_ =
        builder.add(builder.experts_unit(), {{builder.prefix + *spec.shared_gate + ".weight",
                                              {1, spec.hidden},
                                              {.deviation = spec.deviation}}});
  }
  layout_ = declare(builder, spec);
  if (builder.options.device == DeviceKind::kCuda) {
    builder.layout.ample_tokens = ample_tokens_for(spec.rule);
  }
}

SublayerLayout Experts::declare(const UnitBuilder& builder, const ExpertsSpec& spec) const {
  const int64_t stream = builder.bytes(spec.hidden);
  const int64_t rows = spec.rule.chosen * stream;
  const int64_t activated = builder.bytes(spec.rule.chosen * spec.width);
  const int64_t expanded = 2 * activated;
  // Beside the expanded rows or their gradient, backward holds the permuted ones or a second copy,
  // and those that are activated. An adapter's term is as large as what it is added to.
  const int64_t widest = std::max(rows, expanded);
  const bool has_adapters = up_.has_adapters() || down_.has_adapters();
  SublayerLayout layout{
      .name = "experts",
      .dropout_name = "mlp",
      .saved = {router_.saved(), {"expanded", expanded, true, moving(stream + rows, up_.cost())}},
      .output = moving(expanded + activated + rows + stream, down_.cost()),
      .repeated = moving(down_.reads_input() ? expanded + activated : 0),
      .scratch_bytes_per_token =
          widest + activated +
          std::max(has_adapters ? widest : 0,
                   builder.reference_bytes(2 * spec.rule.chosen * spec.width)),
      .matrix_bytes = up_.matrix_bytes(),
      .bytes_per_micro_batch = up_.bytes_per_micro_batch() + down_.bytes_per_micro_batch()};
  if (shared_) declare_shared(builder, spec.hidden, layout);
  return layout;
}

// Its backward comes last, when the experts' rows are gone.
void Experts::declare_shared(const UnitBuilder& builder, int64_t hidden,
                             SublayerLayout& layout) const {
  const SublayerLayout& own = shared_->layout();
  for (plan::SavedEntry entry : own.saved) {
    entry.name = "shared " + entry.name;
    layout.saved.push_back(std::move(entry));
  }
  if (shared_gate_) {
    layout.saved.push_back({"shared output", builder.bytes(hidden), true, own.output});
  } else {
    layout.output += own.output;
  }
  layout.repeated += own.repeated;
  layout.scratch_bytes_per_token = std::max(
      layout.scratch_bytes_per_token, own.scratch_bytes_per_token + builder.bytes(2 * hidden) -
                                          layout.saved[kExpanded].bytes_per_token);
  layout.fixed_scratch_bytes = own.fixed_scratch_bytes;
  layout.matrix_bytes = std::max(layout.matrix_bytes, own.matrix_bytes);
}

bool Experts::decodes_without_host(const at::TensorOptions& options) const {
  return kernels::groups_without_host(options, up_.sides()) &&
         kernels::groups_without_host(options, down_.sides());
}

kernels::Gate Experts::gate(const Call& call, const Routing& routing) const {
  return {gating_, up_.bias() ? call.weight(*up_.bias()) : at::Tensor(), routing.choices,
          routing.order.choice_of_row};
}

at::Tensor Experts::all_weights(const Routing& routing, at::ScalarType type) {
  const auto& [experts, weights] = routing.choices;
  return weights.new_zeros(routing.logits.sizes(), type)
      .scatter_(1, experts.to(at::kLong), weights.to(type));
}

at::Tensor Experts::shared_weights(const Call& call, const at::Tensor& input) const {
  return input.mm(call.weight(*shared_gate_).t()).sigmoid_();
}

void Experts::recompute(const Call& call, const kernels::GemmOperand& input,
                        std::span<engine::SavedTensors> saved) const {
  if (saved[kRouting].empty()) saved[kRouting] = router_.forward(call, input.values).entry();
  if (saved[kExpanded].empty()) {
    const kernels::Permutation order = Routing::in(saved[kRouting]).order;
    saved[kExpanded] = {up_.forward(call, kernels::permute(order, input.values), order.ends)};
  }
  if (shared_) shared_->recompute(call, input, shared_entries(saved));
  if (shared_gate_ && saved.back().empty()) {
    saved.back() = {shared_->output(call, input, shared_entries(saved))};
  }
}

at::Tensor Experts::output(const Call& call, const kernels::GemmOperand& input,
                           std::span<engine::SavedTensors> saved) const {
  const Routing routing = Routing::in(saved[kRouting]);
  at::Tensor sum = kernels::combine(
      routing.order,
      down_.forward(call, kernels::gate_forward(gate(call, routing), saved[kExpanded][0]),
                    routing.order.ends));
  if (down_.bias()) sum.addmm_(all_weights(routing, sum.scalar_type()), call.weight(*down_.bias()));
  if (shared_gate_) return sum.addcmul_(saved.back()[0], shared_weights(call, input.values));
  return shared_ ? sum.add_(shared_->output(call, input, shared_entries(saved))) : sum;
}

at::Tensor Experts::backward(const Call& call, const at::Tensor& grad_output,
                             kernels::GemmOperand input,
                             std::span<engine::SavedTensors> saved) const {
  const Routing routing = Routing::in(std::exchange(saved[kRouting], {}));
  const kernels::Permutation& order = routing.order;
  const kernels::Gate activation = gate(call, routing);

  at::Tensor rows = down_.backward(
      call, kernels::permute(order, grad_output),
      down_.reads_input() ? kernels::gate_forward(activation, saved[kExpanded][0]) : at::Tensor(),
      order.ends);
  kernels::GateGradients grad =
      kernels::gate_backward(activation, std::exchange(rows, {}), take(saved[kExpanded]));
  if (up_.bias()) biases_backward(call, routing, grad_output, grad);
  rows = up_.backward(call, std::exchange(grad.input, {}),
                      up_.reads_input() ? kernels::permute(order, input.values) : at::Tensor(),
                      order.ends);

  at::Tensor grad_input = kernels::combine(order, std::exchange(rows, {}));
  router_.backward(call, routing, grad.weights, input.values, grad_input);
  if (shared_) shared_backward(call, grad_output, input.values, saved, grad_input);
  return grad_input;
}

// Sums by expert are products with a matrix that marks each one's rows, which add in a fixed order.
void Experts::biases_backward(const Call& call, const Routing& routing,
                              const at::Tensor& grad_output,
                              const kernels::GateGradients& grad) const {
  const at::Tensor experts = routing.choices.experts.to(at::kLong);
  const at::Tensor by_all_weights = routing.logits.new_zeros(routing.logits.sizes());
  kernels::add_product(by_all_weights, grad_output, call.weight(*down_.bias()).t());
  grad.weights.add_(by_all_weights.gather(1, experts));
  if (call.layout.trains(*down_.bias())) {
    kernels::add_product(call.gradient(*down_.bias()),
                         all_weights(routing, grad_output.scalar_type()).t(), grad_output);
  }
  if (!call.layout.trains(*up_.bias())) return;
  const at::Tensor marks =
      grad.input.new_zeros({grad.input.size(0), routing.logits.size(1)})
          .scatter_(1, experts.view({-1, 1}).index_select(0, routing.order.choice_of_row), 1);
  kernels::add_product(call.gradient(*up_.bias()), marks.t(), grad.input);
}

void Experts::shared_backward(const Call& call, const at::Tensor& grad_output,
                              const at::Tensor& input, std::span<engine::SavedTensors> saved,
                              const at::Tensor& grad_input) const {
  at::Tensor grad = grad_output;
  if (shared_gate_) {
    const at::Tensor weights = shared_weights(call, input);
    grad = grad_output.mul(weights);
    const at::Tensor grad_logits = take(saved.back())
                                       .mul_(grad)
                                       .sum(1, /*keepdim=*/true, at::kFloat)
                                       .mul_(weights.neg().add_(1))
                                       .to(input.scalar_type());
    if (call.layout.trains(*shared_gate_)) {
      kernels::add_product(call.gradient(*shared_gate_), grad_logits.t(), input);
    }
    grad_input.addcmul_(grad_logits, call.weight(*shared_gate_));
  }
  grad_input.add_(shared_->backward(call, grad, {input}, shared_entries(saved)));
}

}  // namespace sluice::nn
