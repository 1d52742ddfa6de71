#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "src/nn/linear.h"
#include "src/nn/norm.h"
#include "src/nn/rope.h"
#include "src/nn/sublayer.h"

namespace sluice::nn {

// The projection to queries, keys and values, their norms, RoPE, attention itself, and the
// projection of its result.
class SelfAttention final : public Sublayer {
 public:
  // It adds its table to `tables` if that is new. They must outlive it.
  SelfAttention(const UnitBuilder& builder, const AttentionSpec& spec, RopeTables& tables);

  const SublayerLayout& layout() const override { return layout_; }
  kernels::Fp8Forms input_forms(const Call& call) const override {
    return input_.input_forms(call);
  }
  bool decodes_without_host(const at::TensorOptions& options) const override;

  void recompute(const Call& call, const kernels::GemmOperand& input,
                 std::span<engine::SavedTensors> saved) const override;
  at::Tensor output(const Call& call, const kernels::GemmOperand& input,
                    std::span<engine::SavedTensors> saved) const override;
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, kernels::GemmOperand input,
                      std::span<engine::SavedTensors> saved) const override;

 private:
  enum Entry : uint8_t { kProjected, kAttended };
  struct Norms {
    Normalization queries;
    Normalization keys;
  };

  SublayerLayout declare(const UnitBuilder& builder) const;
  // Of each key/value head, so that every member of a group of that size gets equally many.
  int64_t copies_in(int group) const;

  at::Tensor project(const Call& call, const kernels::GemmOperand& input) const;
  kernels::Heads split(const at::Tensor& projected) const;
  kernels::Heads prepare(const Call& call, const at::Tensor& projected) const;
  kernels::Heads to_own_heads(const SequenceGroup& group, const kernels::Heads& heads) const;
  kernels::Attention settings(const Call& call) const;
  kernels::Attended attend(const Call& call, const at::Tensor& projected) const;
  // The gradients of what prepare() returns, and from those the gradient of what it was given.
  kernels::Heads attend_backward(const Call& call, const at::Tensor& grad_output,
                                 const at::Tensor& projected, kernels::Attended attended) const;
  at::Tensor prepare_backward(const Call& call, const kernels::Heads& grad,
                              const at::Tensor& projected) const;

  AttentionSpec spec_;
  std::string name_;
  bool deterministic_;
  const RopeTable* rope_ = nullptr;
  // In the order of their parameters.
  Linear input_;
  std::optional<Norms> norms_;
  Linear output_;
  SublayerLayout layout_;
  std::optional<plan::ParameterId> sinks_;
};

}  // namespace sluice::nn
