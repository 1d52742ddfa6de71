#include "src/nn/experts.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <ATen/ops/zeros.h>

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
      experts_(spec.rule.experts),
      hidden_(spec.hidden),
      round_rows_(builder.options.device == DeviceKind::kCuda ? 65536 : 1024),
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
  if (builder.layout.expert_parallel > 1) declare_travel(builder, spec, layout);
  if (shared_) declare_shared(builder, spec.hidden, layout);
  return layout;
}

// A rank holds its own rows and their gradients. A round's come beside those, with their copies in
// the order of the experts, and all that a token with one choice needs.
void Experts::declare_travel(const UnitBuilder& builder, const ExpertsSpec& spec,
                             SublayerLayout& layout) const {
  const plan::SavedEntry expanded = std::exchange(layout.saved[kExpanded], unsaved("expanded"));
  const int64_t row = builder.bytes(spec.hidden);
  const int64_t in_round =
      (3 * row) + ((expanded.bytes_per_token + layout.scratch_bytes_per_token) / spec.rule.chosen);
  layout.output += expanded.cost;
  layout.repeated += expanded.cost;
  layout.matrix_bytes += round_rows_ * in_round;
  layout.routed_bytes_per_token = layout.scratch_bytes_per_token = 2 * spec.rule.chosen * row;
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
  if (saved[kExpanded].empty() && call.batch.experts == nullptr)
    saved[kExpanded] = {expand(call, Routing::in(saved[kRouting]), input.values)};
  if (shared_) shared_->recompute(call, input, shared_entries(saved));
  if (shared_gate_ && saved.back().empty()) {
    saved.back() = {shared_->output(call, input, shared_entries(saved))};
  }
}

at::Tensor Experts::output(const Call& call, const kernels::GemmOperand& input,
                           std::span<engine::SavedTensors> saved) const {
  const Routing routing = Routing::in(saved[kRouting]);
  at::Tensor sum = call.batch.experts == nullptr
                       ? contract(call, routing, saved[kExpanded][0])
                       : kernels::combine(routing.order,
                                          remote_forward(call, travelling(routing, input.values)));
  if (down_.bias()) sum.addmm_(all_weights(routing, sum.scalar_type()), call.weight(*down_.bias()));
  if (shared_gate_) return sum.addcmul_(saved.back()[0], shared_weights(call, input.values));
  return shared_ ? sum.add_(shared_->output(call, input, shared_entries(saved))) : sum;
}

at::Tensor Experts::backward(const Call& call, const at::Tensor& grad_output,
                             kernels::GemmOperand input,
                             std::span<engine::SavedTensors> saved) const {
  const Routing routing = Routing::in(std::exchange(saved[kRouting], {}));
  kernels::GateGradients grad;
  if (call.batch.experts == nullptr) {
    grad = local_backward(call, routing, grad_output, input.values, take(saved[kExpanded]));
  } else {
    Travelling rows = travelling(routing, input.values);
    rows.grad_outputs = kernels::permute(routing.order, grad_output);
    grad = remote_backward(call, rows);
    const at::Tensor& places = routing.order.row_of_choice;
    grad = {kernels::combine(routing.order, grad.input),
            grad.weights.index_select(0, places.flatten()).view(places.sizes())};
  }
  if (down_.bias()) last_bias_backward(call, routing, grad_output, grad.weights);
  router_.backward(call, routing, grad.weights, input.values, grad.input);
  if (shared_) shared_backward(call, grad_output, input.values, saved, grad.input);
  return grad.input;
}

void Experts::serve(const Call& call, bool backward) const {
  const at::Tensor ends = at::zeros({experts_}, at::TensorOptions(at::kInt).device(call.device));
  const at::Tensor none = ends.new_empty({0, hidden_}, kernels::scalar_type(call.layout.precision));
  const Travelling rows{ends, none, ends.new_empty({0, 1}, at::kFloat), none};
  if (backward) {
    remote_backward(call, rows);
  } else {
    remote_forward(call, rows);
  }
}

at::Tensor Experts::expand(const Call& call, const Routing& routing,
                           const at::Tensor& input) const {
  return up_.forward(call, kernels::permute(routing.order, input), routing.order.ends);
}

at::Tensor Experts::contract(const Call& call, const Routing& routing,
                             const at::Tensor& expanded) const {
  return kernels::combine(routing.order,
                          down_.forward(call, kernels::gate_forward(gate(call, routing), expanded),
                                        routing.order.ends));
}

kernels::GateGradients Experts::local_backward(const Call& call, const Routing& routing,
                                               const at::Tensor& grad_output,
                                               const at::Tensor& input, at::Tensor expanded) const {
  const kernels::Permutation& order = routing.order;
  const kernels::Gate activation = gate(call, routing);
  at::Tensor rows = down_.backward(
      call, kernels::permute(order, grad_output),
      down_.reads_input() ? kernels::gate_forward(activation, expanded) : at::Tensor(), order.ends);
  kernels::GateGradients grad =
      kernels::gate_backward(activation, std::exchange(rows, {}), std::exchange(expanded, {}));
  if (up_.bias() && call.layout.trains(*up_.bias())) {
    // A product with a matrix that marks each expert's rows adds them in a fixed order.
    const at::Tensor experts =
        routing.choices.experts.to(at::kLong).view({-1, 1}).index_select(0, order.choice_of_row);
    kernels::add_product(
        call.gradient(*up_.bias()),
        grad.input.new_zeros({experts.size(0), experts_}).scatter_(1, experts, 1).t(), grad.input);
  }
  rows =
      up_.backward(call, std::exchange(grad.input, {}),
                   up_.reads_input() ? kernels::permute(order, input) : at::Tensor(), order.ends);
  return {kernels::combine(order, rows), grad.weights};
}

Experts::Travelling Experts::travelling(const Routing& routing, const at::Tensor& input) {
  return {routing.order.ends, kernels::permute(routing.order, input),
          routing.choices.weights.view({-1, 1}).index_select(0, routing.order.choice_of_row)};
}

// Where a row arrives, it is a token with one choice.
Routing Experts::routing_of(const Dispatch& round, const Travelling& rows) const {
  Routing routing{.choices = {round.experts(), round.send(rows.weights)}};
  if (round.experts().numel() > 0) routing.order = {round.experts(), experts_};
  return routing;
}

at::Tensor Experts::remote_forward(const Call& call, const Travelling& rows) const {
  for (const Dispatch& round : Dispatch::plan_rounds(*call.batch.experts, rows.ends, round_rows_)) {
    const Routing routing = routing_of(round, rows);
    at::Tensor own = round.send(rows.inputs);
    if (own.numel() > 0) own = contract(call, routing, expand(call, routing, own));
    round.send_back(own, rows.inputs);
  }
  return rows.inputs;
}

kernels::GateGradients Experts::remote_backward(const Call& call, const Travelling& rows) const {
  for (const Dispatch& round : Dispatch::plan_rounds(*call.batch.experts, rows.ends, round_rows_)) {
    const Routing routing = routing_of(round, rows);
    const at::Tensor input = round.send(rows.inputs);
    const at::Tensor grad_output = round.send(rows.grad_outputs);
    const auto [grad_input, grad_weights] =
        input.numel() > 0
            ? local_backward(call, routing, grad_output, input, expand(call, routing, input))
            : kernels::GateGradients{input, routing.choices.weights};
    round.send_back(grad_input, rows.inputs);
    round.send_back(grad_weights, rows.weights);
  }
  return {rows.inputs, rows.weights};
}

void Experts::last_bias_backward(const Call& call, const Routing& routing,
                                 const at::Tensor& grad_output,
                                 const at::Tensor& grad_weights) const {
  const at::Tensor by_all_weights = routing.logits.new_zeros(routing.logits.sizes());
  kernels::add_product(by_all_weights, grad_output, call.weight(*down_.bias()).t());
  grad_weights.add_(by_all_weights.gather(1, routing.choices.experts.to(at::kLong)));
  if (!call.layout.trains(*down_.bias())) return;
  kernels::add_product(call.gradient(*down_.bias()),
                       all_weights(routing, grad_output.scalar_type()).t(), grad_output);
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
