#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "src/nn/grouped_linear.h"
#include "src/nn/mlp.h"
#include "src/nn/router.h"

namespace sluice::nn {

// A mixture of experts, which drops no token. Its saved entries are these:
//
//   the routing; the experts' expanded rows; a shared expert's own; that one's result, if it is
//   gated
//
// Under expert parallelism the expanded rows are not saved, since a rank cannot know beforehand how
// many it will get. Backward sends the rows again.
class Experts final : public Sublayer {
 public:
  Experts(const UnitBuilder& builder, const ExpertsSpec& spec);

  const SublayerLayout& layout() const override { return layout_; }
  kernels::Fp8Forms input_forms(const Call& /*call*/) const override { return {}; }
  bool decodes_without_host(const at::TensorOptions& options) const override;

  void recompute(const Call& call, const kernels::GemmOperand& input,
                 std::span<engine::SavedTensors> saved) const override;
  at::Tensor output(const Call& call, const kernels::GemmOperand& input,
                    std::span<engine::SavedTensors> saved) const override;
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, kernels::GemmOperand input,
                      std::span<engine::SavedTensors> saved) const override;
  void serve(const Call& call, bool backward) const override;

 private:
  enum Entry : uint8_t { kRouting, kExpanded, kShared };
  // Rows in the order of their experts, on their way to those.
  struct Travelling {
    at::Tensor ends;
    at::Tensor inputs;
    at::Tensor weights;       // fp32 [rows, 1]
    at::Tensor grad_outputs;  // in backward
  };

  SublayerLayout declare(const UnitBuilder& builder, const ExpertsSpec& spec) const;
  void declare_travel(const UnitBuilder& builder, const ExpertsSpec& spec,
                      SublayerLayout& layout) const;
  void declare_shared(const UnitBuilder& builder, int64_t hidden, SublayerLayout& layout) const;

  kernels::Gate gate(const Call& call, const Routing& routing) const;
  // [tokens, experts]: the weight of each, or zero.
  static at::Tensor all_weights(const Routing& routing, at::ScalarType type);

  // The experts that are on this rank, from tokens to the sum of what they make of each.
  at::Tensor expand(const Call& call, const Routing& routing, const at::Tensor& input) const;
  at::Tensor contract(const Call& call, const Routing& routing, const at::Tensor& expanded) const;
  kernels::GateGradients local_backward(const Call& call, const Routing& routing,
                                        const at::Tensor& grad_output, const at::Tensor& input,
                                        at::Tensor expanded) const;

  // Likewise on all ranks of the group, for each row by itself. They overwrite the rows.
  static Travelling travelling(const Routing& routing, const at::Tensor& input);
  Routing routing_of(const Dispatch& round, const Travelling& rows) const;
  at::Tensor remote_forward(const Call& call, const Travelling& rows) const;
  kernels::GateGradients remote_backward(const Call& call, const Travelling& rows) const;

  void last_bias_backward(const Call& call, const Routing& routing, const at::Tensor& grad_output,
                          const at::Tensor& grad_weights) const;

  std::span<engine::SavedTensors> shared_entries(std::span<engine::SavedTensors> saved) const {
    return saved.subspan(kShared, shared_->layout().saved.size());
  }
  at::Tensor shared_weights(const Call& call, const at::Tensor& input) const;
  void shared_backward(const Call& call, const at::Tensor& grad_output, const at::Tensor& input,
                       std::span<engine::SavedTensors> saved, const at::Tensor& grad_input) const;

  kernels::Gating gating_;
  int64_t experts_;
  int64_t hidden_;
  int64_t round_rows_;  // the most that a rank receives at once
  // In the order of their parameters.
  Router router_;
  GroupedLinear up_;
  GroupedLinear down_;
  std::optional<Mlp> shared_;
  std::optional<plan::ParameterId> shared_gate_;
  SublayerLayout layout_;
};

}  // namespace sluice::nn
