#include "src/nn/router.h"

#include "src/kernels/fused.h"
#include "src/nn/load_balance.h"

namespace sluice::nn {

Routing Routing::in(const engine::SavedTensors& entry) {
  Routing routing{entry.at(0), {entry.at(1), entry.at(2)}};
  routing.order.choice_of_row = entry.at(3);
  routing.order.row_of_choice = entry.at(4);
  routing.order.ends = entry.at(5);
  return routing;
}

engine::SavedTensors Routing::entry() const {
  return {logits,    choices.experts, choices.weights, order.choice_of_row, order.row_of_choice,
          order.ends};
}

Router::Router(const UnitBuilder& builder, const ExpertsSpec& spec)
    : rule_(spec.rule), layer_(builder.layer) {
  const std::string name = builder.prefix + spec.router;
  const plan::Initializer random{.deviation = spec.deviation};
  weight_ = builder.add(builder.experts_unit(),
                        {{name + ".weight", {rule_.experts, spec.hidden}, random}});
  if (spec.router_bias) {
    bias_ = builder.add(builder.experts_unit(), {{name + ".bias", {rule_.experts}, random}});
  }
  if (spec.choice_bias) {
    choice_bias_ = builder.add(
        builder.buffer_unit(),
        {{.name = name + "." + *spec.choice_bias, .shape = {rule_.experts}, .is_buffer = true}});
  }
  const int64_t bytes = (rule_.experts + (4 * rule_.chosen)) * size_of(DType::kFp32);
  const double flops = 2 * static_cast<double>(rule_.experts * spec.hidden);
  saved_ = {"routing", bytes, true,
            moving(builder.bytes(spec.hidden) + (4 * bytes),
                   {.flops = flops, .frozen_flops = builder.layout.trains(weight_) ? 0 : flops}),
            Routing::kCountedTensors};
}

// The logits are not rounded, since close ones would tie in bf16.
Routing Router::forward(const Call& call, const at::Tensor& input) const {
  const at::Tensor logits = input.new_zeros({input.size(0), rule_.experts}, at::kFloat);
  if (bias_) logits.add_(call.weight(*bias_));
  kernels::add_product(logits, input, call.weight(weight_).t());
  const kernels::Choices choices =
      kernels::route(rule_, logits, choice_bias_ ? call.weight(*choice_bias_) : at::Tensor());
  if (call.balance != nullptr) call.balance->count(call.batch, layer_, choices.experts);
  return {logits, choices, {choices.experts, rule_.experts}};
}

void Router::backward(const Call& call, const Routing& routing, const at::Tensor& grad_weights,
                      const at::Tensor& input, const at::Tensor& grad_input) const {
  const at::Tensor exact =
      kernels::route_backward(rule_, routing.logits, routing.choices.experts, grad_weights);
  if (call.balance != nullptr) call.balance->add_gradient(call.batch, routing.logits, exact);
  const at::Tensor grad = exact.to(input.scalar_type());
  if (call.layout.trains(weight_)) kernels::add_product(call.gradient(weight_), grad.t(), input);
  if (bias_ && call.layout.trains(*bias_)) kernels::add_column_sums(call.gradient(*bias_), exact);
  grad_input.addmm_(grad, call.weight(weight_));
}

}  // namespace sluice::nn
