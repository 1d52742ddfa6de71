#pragma once

#include <cstdint>

#include "src/nn/linear.h"
#include "src/nn/sublayer.h"

namespace sluice::nn {

// down(activation(up(input))).
//
// Its two intermediates are most of a layer's activations. So with very long rows it is tiled: it
// takes the tokens a tile at a time, saves nothing, and its backward makes each tile's
// intermediates again. That orders sums, so it follows from sizes and never from a plan.
class Mlp final : public Sublayer {
 public:
  // In tokens; 0 if it is not tiled.
  static int64_t tile_for(const UnitBuilder& builder);

  Mlp(const UnitBuilder& builder, const MlpSpec& spec);

  const SublayerLayout& layout() const override { return layout_; }
  kernels::Fp8Forms input_forms(const Call& call) const override {
    return layout_.takes_fp8 ? up_.input_forms(call) : kernels::Fp8Forms{};
  }

  void recompute(const Call& call, const kernels::GemmOperand& input,
                 std::span<engine::SavedTensors> saved) const override;
  at::Tensor output(const Call& call, const kernels::GemmOperand& input,
                    std::span<engine::SavedTensors> saved) const override;
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, kernels::GemmOperand input,
                      std::span<engine::SavedTensors> saved) const override;

 private:
  enum Entry : uint8_t { kExpanded, kActivated };

  SublayerLayout declare(const UnitBuilder& builder, int64_t width) const;
  kernels::GemmOperand activate(const Call& call, const at::Tensor& expanded) const;
  at::Tensor backward_from(const Call& call, const at::Tensor& grad_output,
                           kernels::GemmOperand input, at::Tensor expanded,
                           kernels::GemmOperand activated) const;
  template <class Work>
  at::Tensor by_tiles(const Call& call, const at::Tensor& input, Work work) const;

  kernels::Activation activation_;
  Linear up_;
  Linear down_;
  int64_t tile_;
  SublayerLayout layout_;
};

}  // namespace sluice::nn
