#include "src/api/user_objective.h"

#include <utility>

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "src/model/module_block.h"

namespace sluice {

BlockLayout UserObjective::describe(const at::Tensor& example_output) {
  // The output in fp32, what a usual loss keeps of it, and the gradients of both.
  constexpr int64_t kCopies = 4;
  const int64_t row = example_output.numel() / example_output.size(0) * size_of(DType::kFp32);
  return {.name = "loss", .scratch_bytes_per_token = kCopies * row};
}

UserObjective::UserObjective(Loss loss, at::Tensor targets, int64_t all_rows, double loss_scale)
    : loss_(std::move(loss)),
      targets_(std::move(targets)),
      all_rows_(all_rows),
      loss_scale_(loss_scale) {}

at::Tensor UserObjective::differentiate(const BlockCall& call, const at::Tensor& input) {
  const c10::AutoGradMode with_autograd(true);
  const at::Tensor leaf = input.detach().requires_grad_();
  const at::Tensor mean =
      loss_(leaf.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true),
            targets_.defined() ? rows_of(call, targets_).to(input.device()) : at::Tensor());
  if (!mean.defined() || mean.numel() != 1 || !mean.requires_grad()) {
    throw InputError("the loss must be one number that depends on the output: the mean over the ",
                     "rows that it is given");
  }
  const double share = static_cast<double>(call.batch.size()) / static_cast<double>(all_rows_);
  const at::Tensor part = mean.detach().to(at::kDouble).mul(share).sum();
  sum_ = sum_.defined() ? sum_.add_(part) : part;
  return torch::autograd::grad({mean}, {leaf},
                               {mean.new_full(mean.sizes(), share * loss_scale_)})[0];
}

void UserObjective::evaluate(const BlockCall& /*call*/, const at::Tensor& input) {
  outputs_.push_back(input.to(at::kCPU, at::kFloat));
}

std::vector<double> UserObjective::totals() const {
  return {sum_.defined() ? sum_.item<double>() : 0};
}

}  // namespace sluice
