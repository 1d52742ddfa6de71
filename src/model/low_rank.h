#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/model/block.h"
#include "src/model/unit_builder.h"

namespace sluice {

// LoRA's adapters beside one frozen GEMM. To each projection that is a target they add
//
//   up(scale * down(dropout(input)))
//
// The projections read the same input, so their `down` matrices are stacked and share one mask.
// Nothing is stashed: the narrow product in the middle is cheaper to make again.
class LowRank {
 public:
  // Nothing if none of `outputs` is a target.
  static std::optional<LowRank> add_to(const UnitBuilder& builder, int64_t inputs,
                                       const std::vector<Projection>& outputs);

  void add_forward(const BlockCall& call, const at::Tensor& input, const at::Tensor& output) const;
  // Returns the gradient of the narrow product, for the next.
  at::Tensor backward_weights(const BlockCall& call, const at::Tensor& grad_output,
                              const at::Tensor& input) const;
  void add_backward_input(const BlockCall& call, const at::Tensor& grad_narrow,
                          const at::Tensor& grad_input) const;

  double flops() const { return flops_; }

 private:
  struct Target {
    ParameterId up;
    int64_t first_column;  // of the GEMM's output
    int64_t width;

    at::Tensor part_of(const at::Tensor& output) const {
      return output.narrow(1, first_column, width);
    }
  };

  LowRank() = default;
  at::Tensor dropped(const BlockCall& call, const at::Tensor& input) const;
  // One [tokens, rank] for each target.
  std::vector<at::Tensor> narrow_products(const BlockCall& call, const at::Tensor& input) const;

  ParameterId down_;
  std::vector<Target> targets_;
  double scale_ = 1;
  float dropout_ = 0;
  std::string dropout_name_;
  double flops_ = 0;
};

}  // namespace sluice
