#include "src/nn/grouped_linear.h"

#include <algorithm>

#include "sluice/core/text.h"
#include "src/kernels/experts.h"
#include "src/nn/lora.h"

namespace sluice::nn {

GroupedLinear::GroupedLinear(const UnitBuilder& builder, const ExpertsSpec& spec, Which which)
    : experts_(spec.rule.experts), transposed_(spec.transposed) {
  const bool is_up = which == Which::kUp;
  const std::string down = str(spec.block, checkpoint::kExpertsDown);
  const std::string name = is_up ? str(spec.block, checkpoint::kExpertsUp) : down;
  const int64_t inputs = is_up ? spec.hidden : spec.width;
  const int64_t outputs = is_up ? 2 * spec.width : spec.hidden;
  sides_ = {inputs, outputs};
  weight_ = builder.add_experts_matrix({builder.prefix + name,
                                        transposed_ ? std::vector{experts_, inputs, outputs}
                                                    : std::vector{experts_, outputs, inputs},
                                        {.deviation = spec.deviation},
                                        transposed_});
  if (spec.bias) {
    bias_ = builder.add(
        builder.experts_unit(),
        {{.name = builder.prefix + name + "_bias", .shape = {experts_, outputs}, .is_bias = true}});
  }

  const int64_t elements = experts_ / builder.layout.expert_parallel * inputs * outputs;
  is_trained_ = builder.layout.trains(weight_);
  cost_.flops = 2 * static_cast<double>(spec.rule.chosen * inputs * outputs);
  cost_.frozen_flops = is_trained_ ? 0 : cost_.flops;
  matrix_bytes_ = builder.expanded_bytes(weight_);
  if (is_trained_) {
    matrix_bytes_ = builder.bytes(builder.runs_references() ? 3 * inputs * outputs : elements);
    summed_bytes_ =
        2 * static_cast<double>(builder.bytes(elements) + (elements * size_of(DType::kFp32)));
  }

  const checkpoint::LoraConfig& lora = builder.options.lora;
  if (!lora.adapts(name)) return;
  add_adapters(builder,
               str(checkpoint::kAdapterPrefix, builder.prefix, checkpoint::module_of(name),
                   is_up && lora.adapts(down) ? checkpoint::kInnerWrapper : ""),
               inputs, outputs);
  cost_.flops += 2 * static_cast<double>(spec.rule.chosen * lora.rank * (inputs + outputs));
  cost_ = moving(builder.bytes(spec.rule.chosen * (inputs + (4 * outputs))), cost_);
}

void GroupedLinear::add_adapters(const UnitBuilder& builder, const std::string& module,
                                 int64_t inputs, int64_t outputs) {
  const checkpoint::LoraConfig& lora = builder.options.lora;
  const int64_t ranks = experts_ * lora.rank;
  const auto add = [&](const plan::NamedTensor& tensor) {
    return builder.layout.add_parameter(builder.adapter_unit(), {tensor});
  };
  adapters_ = {
      add({str(module, checkpoint::kAdapterDown), {ranks, inputs}, adapter_initializer(inputs)}),
      add({str(module, checkpoint::kAdapterUp), {outputs, ranks}}), lora.scale()};
  sides_.push_back(lora.rank);
  matrix_bytes_ += builder.bytes(ranks * std::max(inputs, outputs));
}

at::Tensor GroupedLinear::narrow_product(const Call& call, const at::Tensor& input,
                                         const at::Tensor& ends) const {
  return kernels::grouped_product(input, as_down(call, call.weight(adapters_->down)), ends)
      .mul_(adapters_->scale);
}

at::Tensor GroupedLinear::forward(const Call& call, const at::Tensor& input,
                                  const at::Tensor& all_ends) const {
  const at::Tensor ends = own_part(call, all_ends);
  at::Tensor output = kernels::grouped_product(input, oriented(call.weight(weight_)), ends);
  if (!adapters_ || !call.adapters) return output;
  return output.add_(kernels::grouped_product(narrow_product(call, input, ends),
                                              as_up(call, call.weight(adapters_->up)).contiguous(),
                                              ends));
}

at::Tensor GroupedLinear::backward(const Call& call, const at::Tensor& grad_output,
                                   at::Tensor input, const at::Tensor& all_ends) const {
  const at::Tensor ends = own_part(call, all_ends);
  if (is_trained_) {
    kernels::add_grouped_product(call.gradient(weight_), transposed_ ? input : grad_output,
                                 transposed_ ? grad_output : input, ends);
  }
  at::Tensor grad_narrow;
  if (adapters_) {
    const auto [down, up, scale] = *adapters_;
    kernels::add_grouped_product(as_up(call, call.gradient(up)), narrow_product(call, input, ends),
                                 grad_output, ends);
    grad_narrow =
        kernels::grouped_product(grad_output, as_up(call, call.weight(up)).contiguous().mT(), ends)
            .mul_(scale);
    kernels::add_grouped_product(as_down(call, call.gradient(down)).mT(), grad_narrow, input, ends);
  }
  input.reset();
  at::Tensor grad =
      kernels::grouped_product(grad_output, oriented(call.weight(weight_)).mT(), ends);
  if (!adapters_) return grad;
  return grad.add_(kernels::grouped_product(
      grad_narrow, as_down(call, call.weight(adapters_->down)).mT(), ends));
}

}  // namespace sluice::nn
