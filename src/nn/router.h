#pragma once

#include <cstdint>
#include <optional>

#include "src/kernels/experts.h"
#include "src/nn/context.h"

namespace sluice::nn {

// Where a micro-batch's tokens go in one layer.
struct Routing {
  // As a saved entry, whose last tensor is small enough to stay on the device.
  static constexpr int kCountedTensors = 5;
  static Routing in(const engine::SavedTensors& entry);
  engine::SavedTensors entry() const;

  at::Tensor logits;  // fp32
  kernels::Choices choices;
  kernels::Permutation order;
};

class Router {
 public:
  Router(const UnitBuilder& builder, const ExpertsSpec& spec);

  // The same input always takes the same way.
  Routing forward(const Call& call, const at::Tensor& input) const;
  // Adds its part to `grad_input`.
  void backward(const Call& call, const Routing& routing, const at::Tensor& grad_weights,
                const at::Tensor& input, const at::Tensor& grad_input) const;

  const plan::SavedEntry& saved() const { return saved_; }

 private:
  kernels::RoutingRule rule_;
  int layer_;
  plan::ParameterId weight_;
  std::optional<plan::ParameterId> bias_;
  std::optional<plan::ParameterId> choice_bias_;
  plan::SavedEntry saved_;
};

}  // namespace sluice::nn
