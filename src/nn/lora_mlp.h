#pragma once

#include <cstdint>

#include "src/kernels/lora_activation.h"
#include "src/nn/linear.h"
#include "src/nn/sublayer.h"

namespace sluice::nn {

// An Mlp as LoRA usually has it: gated, frozen, and with an adapter on each projection.
//
// Most of what adapters cost is in passes over the MLP's wide intermediates, so here the activation
// does their part. Only the frozen GEMM's result is saved, without the adapters' terms.
class LoraMlp final : public Sublayer {
 public:
  static bool fits(const UnitBuilder& builder, const MlpSpec& spec);

  LoraMlp(const UnitBuilder& builder, const MlpSpec& spec);

  const SublayerLayout& layout() const override { return layout_; }
  kernels::Fp8Forms input_forms(const Call& /*call*/) const override { return {}; }

  void recompute(const Call& call, const kernels::GemmOperand& input,
                 std::span<engine::SavedTensors> saved) const override;
  at::Tensor output(const Call& call, const kernels::GemmOperand& input,
                    std::span<engine::SavedTensors> saved) const override;
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, kernels::GemmOperand input,
                      std::span<engine::SavedTensors> saved) const override;

 private:
  SublayerLayout declare(const UnitBuilder& builder, int64_t width) const;
  // `narrow` is [tokens, rank] for two or three adapters, side by side.
  kernels::LoraActivation activation(const Call& call, const at::Tensor& narrow) const;

  kernels::Activation kind_;
  Linear up_;
  Linear down_;
  SublayerLayout layout_;
};

}  // namespace sluice::nn
