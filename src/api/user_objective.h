#pragma once

#include <vector>

#include "sluice/library/sharded_model.h"
#include "src/engine/objective.h"

namespace sluice {

// The last block of a program's own model: its loss in a step, and its outputs in a prediction.
class UserObjective final : public Objective {
 public:
  static BlockLayout describe(const at::Tensor& example_output);

  UserObjective() = default;  // for a prediction
  // `all_rows` are those of all ranks.
  UserObjective(Loss loss, at::Tensor targets, int64_t all_rows, double loss_scale);

  at::Tensor differentiate(const BlockCall& call, const at::Tensor& input) override;
  void evaluate(const BlockCall& call, const at::Tensor& input) override;
  // This rank's part of the mean loss.
  std::vector<double> totals() const override;

  const std::vector<at::Tensor>& outputs() const { return outputs_; }  // fp32, on the host

 private:
  Loss loss_;
  at::Tensor targets_;
  int64_t all_rows_ = 0;
  double loss_scale_ = 1;
  at::Tensor sum_;
  std::vector<at::Tensor> outputs_;
};

}  // namespace sluice
