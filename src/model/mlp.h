#pragma once

#include "src/model/options.h"
#include "src/model/parts.h"

namespace sluice {

// down(activation(up(input))).
//
// Its two intermediates are most of a layer's activations. So with very long rows it is tiled: it
// takes the tokens a tile at a time, stashes nothing, and its backward makes each tile's
// intermediates again. That orders sums, so it follows from the row's length and never from a plan.
class Mlp {
 public:
  Mlp(const UnitBuilder& builder, const ModelOptions& options, float down_deviation);

  // Tiles are cut from values, and each is rounded by itself.
  bool takes_codes() const { return tile_ == 0 && up_.takes_codes(); }
  Fp8Forms input_forms(const BlockCall& call) const {
    return takes_codes() ? up_.input_forms(call) : Fp8Forms{};
  }

  at::Tensor expand(const BlockCall& call, const GemmOperand& input) const {
    return up_.forward(call, input);
  }
  GemmOperand activate(const BlockCall& call, const at::Tensor& expanded) const;
  at::Tensor contract(const BlockCall& call, const GemmOperand& activated) const {
    return down_.forward(call, activated);
  }

  struct Saved {
    GemmOperand input;
    at::Tensor expanded;
    GemmOperand activated;
  };
  // Returns the gradient of the input. It lets go of each of `saved` as soon as it can.
  at::Tensor backward(const BlockCall& call, const at::Tensor& grad_output, Saved saved) const;

  int64_t tile() const { return tile_; }  // in tokens; 0 if it is not tiled
  at::Tensor forward_by_tiles(const BlockCall& call, const at::Tensor& input) const;
  at::Tensor backward_by_tiles(const BlockCall& call, const at::Tensor& grad_output,
                               const at::Tensor& input) const;

  const Linear& up() const { return up_; }
  const Linear& down() const { return down_; }

 private:
  template <class Work>
  at::Tensor by_tiles(const BlockCall& call, const at::Tensor& input, Work work) const;

  Activation activation_;
  Linear up_;
  Linear down_;
  int64_t tile_;
};

}  // namespace sluice
