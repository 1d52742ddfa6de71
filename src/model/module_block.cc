#include "src/model/module_block.h"

#include <algorithm>
#include <utility>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/kernels/tensor.h"

namespace sluice {
namespace {

int64_t bytes_per_row(const at::Tensor& rows) {
  return narrow<int64_t>(rows.nbytes()) / rows.size(0);
}

}  // namespace

at::Tensor rows_of(const BlockCall& call, const at::Tensor& rows) {
  return rows.narrow(0, call.batch.first_token_id, call.batch.size());
}

at::Tensor for_compute(const at::Tensor& tensor, at::Device device, DType precision) {
  const at::ScalarType type =
      tensor.is_floating_point() ? scalar_type(precision) : tensor.scalar_type();
  return tensor.detach().to(device, type);
}

ModuleBlock::ModuleBlock(ModelLayout& layout, Stage stage, std::vector<ParameterRef> homes,
                         const at::Tensor& example, const StageTrial& trial,
                         const at::Tensor& rank_inputs)
    : stage_(std::move(stage)),
      homes_(std::move(homes)),
      rank_inputs_(rank_inputs),
      output_bytes_per_row_(bytes_per_row(trial.output)) {
  // Beside what autograd keeps, its backward has as much again in gradients at the most.
  const int64_t held = ceil_div(trial.held_bytes, example.size(0));
  BlockLayout block{.name = stage_.name,
                    .forward = {.bytes = static_cast<double>(held)},
                    .output_bytes_per_token = output_bytes_per_row_,
                    .scratch_bytes_per_token = (2 * held) + bytes_per_row(example),
                    .slice_tokens = 1};
  if (!layout.blocks.empty()) block.saved.push_back({"input", bytes_per_row(example)});
  for (const ParameterRef& home : homes_) {
    const int64_t elements = layout.at(home.id).elements();
    block.forward.flops += 2 * static_cast<double>(elements);
    // Autograd makes each weight's gradient whole, however many rows there are.
    if (layout.trains(home.id)) block.slice_bytes_per_token += elements * size_of(layout.precision);
    if (std::ranges::count(block.units, home.id.unit) == 0) block.units.push_back(home.id.unit);
  }
  for (const Stage::Member& buffer : stage_.buffers) {
    layout.constant_bytes += narrow<int64_t>(buffer.tensor.nbytes());
  }
  layout.blocks.push_back(block);
}

at::Tensor ModuleBlock::forward(const BlockCall& call, const at::Tensor& input, Stash& stash) {
  if (input.defined()) stash[0] = {input};
  const ParameterSwap loan(stage_.parameters, weights(call));
  at::Tensor output = call_stage(stage_, input.defined() ? input : first_input(call), seed(call));
  if (bytes_per_row(output) > output_bytes_per_row_) {
    throw InputError("the stage ", stage_.name, " returns ", output.sizes(), ", whose rows are ",
                     "larger than for the example. Give the builder the largest example");
  }
  // A view of the weights would change when the engine uses their place again.
  const auto is_viewed = [&](const Stage::Member& it) { return output.is_alias_of(it.tensor); };
  return std::ranges::any_of(stage_.parameters, is_viewed) ? output.clone() : output;
}

at::Tensor ModuleBlock::backward(const BlockCall& call, const at::Tensor& grad_output,
                                 Stash& stash) {
  const bool first = stash.empty();
  const at::Tensor input = first ? first_input(call) : stash[0][0].detach().requires_grad_();
  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> sums;
  for (size_t i = 0; i < homes_.size(); ++i) {
    const at::Tensor& parameter = stage_.parameters[i].tensor;
    if (!call.layout.trains(homes_[i].id) || !parameter.requires_grad()) continue;
    leaves.push_back(parameter);
    sums.push_back(call.gradient(homes_[i].id).view(homes_[i].shape));
  }
  if (!first) leaves.push_back(input);
  if (leaves.empty()) return {};

  const ParameterSwap loan(stage_.parameters, weights(call));
  std::vector<at::Tensor> grads(leaves.size());
  {
    const c10::AutoGradMode with_autograd(true);
    const at::Tensor output = call_stage(stage_, input, seed(call));
    if (output.requires_grad()) {
      grads = torch::autograd::grad({output}, leaves, {grad_output}, /*retain_graph=*/false,
                                    /*create_graph=*/false, /*allow_unused=*/true);
    }
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!grads[i].defined()) continue;
    sums[i].add_(grads[i].is_sparse() ? grads[i].to_dense() : grads[i]);
  }
  if (first) return {};
  return grads.back().defined() ? grads.back() : input.new_zeros(input.sizes());
}

std::vector<at::Tensor> ModuleBlock::weights(const BlockCall& call) const {
  std::vector<at::Tensor> values;
  values.reserve(homes_.size());
  for (const auto& [id, shape] : homes_) values.push_back(call.weight(id).view(shape));
  return values;
}

at::Tensor ModuleBlock::first_input(const BlockCall& call) const {
  return for_compute(rows_of(call, rank_inputs_), call.batch.tokens.device(),
                     call.layout.precision);
}

uint64_t ModuleBlock::seed(const BlockCall& call) const {
  return call.batch.dropout(stage_.name, 0).key.bits(call.batch.first_token_id);
}

}  // namespace sluice
