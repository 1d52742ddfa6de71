#include <limits>
#include <optional>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "src/kernels/reference.h"

namespace sluice::kernels::reference {
namespace {

constexpr double kNoDivisionByZero = 1e-20;

at::Tensor scores_of(const RoutingRule& rule, const at::Tensor& logits) {
  return rule.score == RoutingRule::Score::kSoftmax ? logits.softmax(1) : logits.sigmoid();
}

at::Tensor row_sums(const at::Tensor& rows) { return rows.sum(1, /*keepdim=*/true); }

// The columns of each row's `count` highest.
at::Tensor best_of(const at::Tensor& merits, int64_t count) {
  return std::get<1>(merits.sort(std::optional(true), 1, /*descending=*/true)).narrow(1, 0, count);
}

at::Tensor within_best_groups(const RoutingRule& rule, const at::Tensor& merits) {
  const at::Tensor by_group = merits.unflatten(1, {rule.groups, -1});
  const at::Tensor of_group = std::get<0>(by_group.topk(2, 2)).sum(2);
  const at::Tensor is_out = of_group.new_ones(of_group.sizes(), at::kBool)
                                .scatter_(1, best_of(of_group, rule.chosen_groups), 0);
  return by_group.masked_fill(is_out.unsqueeze(2), -std::numeric_limits<float>::infinity())
      .flatten(1);
}

// A gate's inputs in fp32, and each row's weight.
struct GateInputs {
  GateInputs(const Gate& gate, const at::Tensor& input)
      : is_clamped(gate.kind == Gating::kClamped) {
    const auto by_row = [&](const at::Tensor& it) {
      return it.flatten().index_select(0, gate.choice_of_row);
    };
    at::Tensor both = input.to(at::kFloat);
    if (gate.bias.defined())
      both = both.add(gate.bias.index_select(0, by_row(gate.choices.experts)));
    raw_gate = is_clamped ? both.slice(1, 0, both.size(1), 2) : both.chunk(2, 1)[0];
    raw_up = is_clamped ? both.slice(1, 1, both.size(1), 2) : both.chunk(2, 1)[1];
    weights = by_row(gate.choices.weights).unsqueeze(1);
  }

  at::Tensor gate() const { return is_clamped ? raw_gate.clamp_max(kClampedLimit) : raw_gate; }
  at::Tensor up() const {
    return is_clamped ? raw_up.clamp(-kClampedLimit, kClampedLimit).add_(1) : raw_up;
  }
  float slope() const { return is_clamped ? kClampedSlope : 1; }
  at::Tensor sigmoid() const { return gate().mul(slope()).sigmoid_(); }

  bool is_clamped;
  at::Tensor raw_gate;
  at::Tensor raw_up;
  at::Tensor weights;
};

}  // namespace

Choices route(const RoutingRule& rule, const at::Tensor& logits, const at::Tensor& bias) {
  const at::Tensor scores = scores_of(rule, logits);
  at::Tensor merits = rule.score == RoutingRule::Score::kSoftmax ? logits : scores;
  if (bias.defined()) merits = merits.add(bias);
  if (rule.groups > 1) merits = within_best_groups(rule, merits);
  const at::Tensor experts = best_of(merits, rule.chosen);
  const at::Tensor weights = scores.gather(1, experts);
  if (rule.normalizes) weights.div_(row_sums(weights).add_(kNoDivisionByZero));
  return {experts.to(at::kInt).contiguous(), weights.mul_(rule.scale)};
}

at::Tensor route_backward(const RoutingRule& rule, const at::Tensor& logits,
                          const at::Tensor& experts, const at::Tensor& grad_weights) {
  const at::Tensor columns = experts.to(at::kLong);
  const at::Tensor scores = scores_of(rule, logits);
  const at::Tensor chosen = scores.gather(1, columns);
  const at::Tensor grad = grad_weights.mul(rule.scale);
  if (rule.normalizes) {
    const at::Tensor total = row_sums(chosen).add_(kNoDivisionByZero);
    grad.sub_(row_sums(grad.mul(chosen)).div_(total)).div_(total);
  }
  const at::Tensor spread =
      scores.new_zeros(scores.sizes()).scatter_(1, columns, grad.mul_(chosen));
  return spread.sub_(
      scores.mul_(rule.score == RoutingRule::Score::kSoftmax ? row_sums(grad) : spread));
}

at::Tensor permute(const Permutation& order, const at::Tensor& tokens) {
  return tokens.index_select(0, order.choice_of_row.div(order.row_of_choice.size(1), "floor"));
}

at::Tensor combine(const Permutation& order, const at::Tensor& rows) {
  const at::Tensor sum = rows.new_zeros({order.row_of_choice.size(0), rows.size(1)}, at::kFloat);
  for (const at::Tensor& of_choice : order.row_of_choice.unbind(1)) {
    sum.add_(rows.index_select(0, of_choice));
  }
  return sum.to(rows.scalar_type());
}

at::Tensor gate_forward(const Gate& gate, const at::Tensor& input) {
  const GateInputs in(gate, input);
  return in.sigmoid().mul_(in.gate()).mul_(in.up()).mul_(in.weights).to(input.scalar_type());
}

GateGradients gate_backward(const Gate& gate, const at::Tensor& grad_output,
                            const at::Tensor& input) {
  const GateInputs in(gate, input);
  const at::Tensor sigmoid = in.sigmoid();
  const at::Tensor grad_up = sigmoid.mul(in.gate()).mul_(grad_output);
  const at::Tensor of_rows = grad_up.mul(in.up()).sum(1);
  grad_up.mul_(in.weights);
  const at::Tensor grad_gate = sigmoid.neg().add_(1).mul_(in.gate()).mul_(in.slope()).add_(1);
  grad_gate.mul_(sigmoid).mul_(in.up()).mul_(grad_output).mul_(in.weights);
  if (in.is_clamped) {
    grad_gate.masked_fill_(in.raw_gate.gt(kClampedLimit), 0);
    grad_up.masked_fill_(in.raw_up.abs().gt(kClampedLimit), 0);
  }
  const at::Tensor both = in.is_clamped ? at::stack({grad_gate, grad_up}, 2).flatten(1)
                                        : at::cat({grad_gate, grad_up}, 1);
  return {both.to(input.scalar_type()),
          of_rows.scatter(0, gate.choice_of_row.to(at::kLong), of_rows)
              .view(gate.choices.weights.sizes())};
}

}  // namespace sluice::kernels::reference
