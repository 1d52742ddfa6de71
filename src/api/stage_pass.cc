#include "src/api/stage_pass.h"

#include <algorithm>
#include <utility>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "sluice/core/error.h"

namespace sluice::api {
namespace {

int64_t bytes_per_row(const at::Tensor& rows) {
  return narrow<int64_t>(rows.nbytes()) / rows.size(0);
}

}  // namespace

at::Tensor for_compute(const at::Tensor& tensor, at::Device device, DType precision) {
  const at::ScalarType type =
      tensor.is_floating_point() ? kernels::scalar_type(precision) : tensor.scalar_type();
  return tensor.detach().to(device, type);
}

StageBlock::StageBlock(plan::ModelLayout& layout, Stage stage, std::vector<ParameterRef> refs,
                       const at::Tensor& example, const StageTrial& trial)
    : stage_(std::move(stage)),
      refs_(std::move(refs)),
      output_bytes_per_row_(bytes_per_row(trial.output)) {
  // Beside what autograd keeps, its backward has as much again in gradients at the most.
  const int64_t held = ceil_div(trial.held_bytes, example.size(0));
  plan::BlockLayout block{.name = stage_.name,
                          .forward = {.bytes = static_cast<double>(held)},
                          .output_bytes_per_token = output_bytes_per_row_,
                          .scratch_bytes_per_token = (2 * held) + bytes_per_row(example),
                          .slice_tokens = 1};
  if (!layout.blocks.empty()) block.saved.push_back({"input", bytes_per_row(example)});
  for (const ParameterRef& ref : refs_) {
    const int64_t elements = layout.at(ref.id).elements();
    block.forward.flops += 2 * static_cast<double>(elements);
    // Autograd makes each weight's gradient whole, however many rows there are.
    if (layout.trains(ref.id)) block.slice_bytes_per_token += elements * size_of(layout.precision);
    if (std::ranges::count(block.units, ref.id.unit) == 0) block.units.push_back(ref.id.unit);
  }
  for (const Stage::Member& buffer : stage_.buffers) {
    layout.constant_bytes += narrow<int64_t>(buffer.tensor.nbytes());
  }
  layout.blocks.push_back(block);
}

at::Tensor StageBlock::forward(const engine::BlockCall& call, const at::Tensor& input,
                               uint64_t seed) const {
  const ParameterSwap swap(stage_.parameters, weights(call));
  at::Tensor output = call_stage(stage_, input, seed);
  if (bytes_per_row(output) > output_bytes_per_row_) {
    throw InputError("the stage ", stage_.name, " returns ", output.sizes(), ", whose rows are ",
                     "larger than for the example. Give the builder the largest example");
  }
  // A view of the weights would change when the engine uses their place again.
  const auto is_viewed = [&](const Stage::Member& it) { return output.is_alias_of(it.tensor); };
  return std::ranges::any_of(stage_.parameters, is_viewed) ? output.clone() : output;
}

at::Tensor StageBlock::backward(const engine::BlockCall& call, const at::Tensor& grad_output,
                                const at::Tensor& input, uint64_t seed) const {
  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> sums;
  for (size_t i = 0; i < refs_.size(); ++i) {
    const at::Tensor& parameter = stage_.parameters[i].tensor;
    if (!call.layout.trains(refs_[i].id) || !parameter.requires_grad()) continue;
    leaves.push_back(parameter);
    sums.push_back(call.gradient(refs_[i].id).view(refs_[i].shape));
  }
  if (input.requires_grad()) leaves.push_back(input);
  if (leaves.empty()) return {};

  const ParameterSwap swap(stage_.parameters, weights(call));
  std::vector<at::Tensor> grads(leaves.size());
  {
    const c10::AutoGradMode with_autograd(true);
    const at::Tensor output = call_stage(stage_, input, seed);
    if (output.requires_grad()) {
      grads = torch::autograd::grad({output}, leaves, {grad_output}, /*retain_graph=*/false,
                                    /*create_graph=*/false, /*allow_unused=*/true);
    }
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!grads[i].defined()) continue;
    sums[i].add_(grads[i].is_sparse() ? grads[i].to_dense() : grads[i]);
  }
  if (!input.requires_grad()) return {};
  return grads.back().defined() ? grads.back() : input.new_zeros(input.sizes());
}

std::vector<at::Tensor> StageBlock::weights(const engine::BlockCall& call) const {
  std::vector<at::Tensor> values;
  values.reserve(refs_.size());
  for (const auto& [id, shape] : refs_) values.push_back(call.weight(id).view(shape));
  return values;
}

plan::BlockLayout describe_loss(const at::Tensor& example_output) {
  // The output in fp32, what a usual loss keeps of it, and the gradients of both.
  constexpr int64_t kCopies = 4;
  const int64_t row = example_output.numel() / example_output.size(0) * size_of(DType::kFp32);
  return {.name = "loss", .scratch_bytes_per_token = kCopies * row};
}

std::vector<int64_t> StagePass::micro_batch_sizes() const {
  std::vector<int64_t> sizes;
  for (int64_t left = inputs_.size(0); left > 0; left -= micro_batch_)
    sizes.push_back(std::min(left, micro_batch_));
  return sizes;
}

at::Tensor StagePass::rows_of(const engine::BlockCall& call, const at::Tensor& all) const {
  return all.slice(0, call.micro_batch * micro_batch_, (call.micro_batch + 1) * micro_batch_);
}

at::Tensor StagePass::first_input(const engine::BlockCall& call) const {
  return for_compute(rows_of(call, inputs_), call.device, call.layout.precision);
}

uint64_t StagePass::seed(const engine::BlockCall& call) const {
  const RandomKey key =
      training_ ? training_->random.with(stages_[call.index].name()) : RandomKey();
  return key.bits(call.micro_batch * micro_batch_);
}

at::Tensor StagePass::forward(const engine::BlockCall& call, const at::Tensor& input,
                              engine::SavedActivations& saved) {
  if (call.index > 0) saved[0] = {input};
  return stages_[call.index].forward(call, call.index > 0 ? input : first_input(call), seed(call));
}

at::Tensor StagePass::backward(const engine::BlockCall& call, const at::Tensor& grad_output,
                               engine::SavedActivations& saved) {
  const at::Tensor input =
      call.index > 0 ? saved[0][0].detach().requires_grad_() : first_input(call);
  return stages_[call.index].backward(call, grad_output, input, seed(call));
}

at::Tensor StagePass::finish(const engine::BlockCall& call, const at::Tensor& input) {
  if (!training_) {
    outputs_.push_back(input.to(at::kCPU, at::kFloat));
    return {};
  }
  const auto& [loss, targets, all_rows, loss_scale, random] = *training_;
  const c10::AutoGradMode with_autograd(true);
  const at::Tensor leaf = input.detach().requires_grad_();
  const at::Tensor mean =
      loss(leaf.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true),
           targets.defined() ? rows_of(call, targets).to(input.device()) : at::Tensor());
  if (!mean.defined() || mean.numel() != 1 || !mean.requires_grad()) {
    throw InputError("the loss must be one number that depends on the output: the mean over the ",
                     "rows that it is given");
  }
  const double share = static_cast<double>(input.size(0)) / static_cast<double>(all_rows);
  const at::Tensor part = mean.detach().to(at::kDouble).mul(share).sum();
  loss_ = loss_.defined() ? loss_.add_(part) : part;
  return torch::autograd::grad({mean}, {leaf},
                               {mean.new_full(mean.sizes(), share * loss_scale)})[0];
}

}  // namespace sluice::api
