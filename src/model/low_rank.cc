#include "src/model/low_rank.h"

#include <cmath>
#include <utility>

#include <ATen/ops/cat.h>

#include "sluice/core/text.h"
#include "src/kernels/fused.h"

namespace sluice {

std::optional<LowRank> LowRank::add_to(const UnitBuilder& builder, int64_t inputs,
                                       const std::vector<Projection>& outputs) {
  const LoraConfig& lora = builder.lora;
  // `up` starts at zero, and `down` with the variance of PEFT's uniform draw.
  const Initializer spread{.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))};
  LowRank adapters;
  std::vector<NamedTensor> downs;
  int64_t next_column = 0;
  for (const auto& [name, width] : outputs) {
    const int64_t column = std::exchange(next_column, next_column + width);
    if (!lora.adapts(name)) continue;
    const std::string module = str(kAdapterPrefix, builder.prefix, name);
    downs.push_back({str(module, kAdapterDown), {lora.rank, inputs}, spread});
    const ParameterId up = builder.layout.add_parameter(
        *builder.adapter_unit, {{str(module, kAdapterUp), {width, lora.rank}}});
    adapters.targets_.push_back({up, column, width});
    adapters.flops_ += 2 * static_cast<double>(lora.rank * (inputs + width));
  }
  if (downs.empty()) return std::nullopt;
  adapters.down_ = builder.layout.add_parameter(*builder.adapter_unit, downs);
  adapters.scale_ = lora.scale();
  adapters.dropout_ = static_cast<float>(lora.dropout);
  adapters.dropout_name_ = downs[0].name;
  return adapters;
}

void LowRank::add_forward(const BlockCall& call, const at::Tensor& input,
                          const at::Tensor& output) const {
  const std::vector<at::Tensor> narrow = narrow_products(call, dropped(call, input));
  for (size_t i = 0; i < targets_.size(); ++i) {
    targets_[i].part_of(output).addmm_(narrow[i], call.weight(targets_[i].up).t());
  }
}

at::Tensor LowRank::backward_weights(const BlockCall& call, const at::Tensor& grad_output,
                                     const at::Tensor& input) const {
  const at::Tensor seen = dropped(call, input);
  std::vector<at::Tensor> narrow = narrow_products(call, seen);
  for (size_t i = 0; i < targets_.size(); ++i) {
    const at::Tensor grad = targets_[i].part_of(grad_output);
    kernels::add_product(call.gradient(targets_[i].up), grad.t(), narrow[i]);
    narrow[i] = grad.mm(call.weight(targets_[i].up));
  }
  at::Tensor grad_narrow = at::cat(narrow, 1).mul_(scale_);
  kernels::add_product(call.gradient(down_), grad_narrow.t(), seen);
  return grad_narrow;
}

void LowRank::add_backward_input(const BlockCall& call, const at::Tensor& grad_narrow,
                                 const at::Tensor& grad_input) const {
  const kernels::Dropout mask = call.batch.dropout(dropout_name_, dropout_);
  if (mask.probability == 0) {
    grad_input.addmm_(grad_narrow, call.weight(down_));
    return;
  }
  const at::Tensor grad = grad_narrow.mm(call.weight(down_));
  kernels::dropout(grad, mask);
  grad_input.add_(grad);
}

at::Tensor LowRank::dropped(const BlockCall& call, const at::Tensor& input) const {
  const kernels::Dropout mask = call.batch.dropout(dropout_name_, dropout_);
  at::Tensor result = mask.probability > 0 ? input.clone() : input;
  kernels::dropout(result, mask);
  return result;
}

std::vector<at::Tensor> LowRank::narrow_products(const BlockCall& call,
                                                 const at::Tensor& input) const {
  return input.mm(call.weight(down_).t()).mul_(scale_).chunk(std::ssize(targets_), 1);
}

}  // namespace sluice
