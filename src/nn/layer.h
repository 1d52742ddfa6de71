#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/nn/norm.h"
#include "src/nn/rope.h"
#include "src/nn/sublayer.h"

namespace sluice::nn {

// A ResidualSpec at work. Of its layer's saved entries it has these, in this order:
//
//   the stream that it adds to; that stream's norm; the sublayer's own; the sublayer's result
//
// The second is there only with a pre-norm, and the last only with a post-norm.
class Residual {
 public:
  // Its entries begin at `first`.
  Residual(const UnitBuilder& builder, const ResidualSpec& spec, RopeTables& tables, size_t first);

  const Sublayer& sublayer() const { return *sublayer_; }
  const SublayerLayout& layout() const { return sublayer_->layout(); }
  // Its entries but for the stream, and then what is left to make its branch from them.
  std::vector<plan::SavedEntry> declare(int64_t stream_bytes) const;
  plan::Cost branch_cost(int64_t stream_bytes) const;
  int64_t scratch_bytes_per_token(int64_t stream_bytes) const;

  const at::Tensor& stream(const engine::SavedActivations& saved) const {
    return saved[stream_].at(0);
  }
  bool has_stream(const engine::SavedActivations& saved) const { return !saved[stream_].empty(); }
  // Sets its stream to the previous one's plus that one's `branch`, which it may overwrite.
  void join(const Call& call, const at::Tensor& branch, const at::Tensor& previous,
            engine::SavedActivations& saved) const;
  // Fills its other entries that are empty.
  void recompute(const Call& call, engine::SavedActivations& saved) const;
  // What it adds to the stream.
  at::Tensor branch(const Call& call, engine::SavedActivations& saved) const;
  // From the gradient of stream + branch to that of the stream. It empties its entries.
  at::Tensor backward(const Call& call, const at::Tensor& grad_sum,
                      engine::SavedActivations& saved) const;

 private:
  std::span<engine::SavedTensors> sublayers_entries(engine::SavedActivations& saved) const;
  engine::SavedTensors& normed(engine::SavedActivations& saved) const { return saved[stream_ + 1]; }
  engine::SavedTensors& result(engine::SavedActivations& saved) const;
  kernels::GemmOperand input(engine::SavedActivations& saved) const;
  // In place. It is its own backward.
  void drop_out_and_scale(const Call& call, const at::Tensor& values) const;

  // In the order of their parameters.
  std::optional<Normalization> pre_norm_;
  std::unique_ptr<Sublayer> sublayer_;
  std::optional<Normalization> post_norm_;
  double scale_;
  float dropout_;
  std::string dropout_name_;
  size_t stream_;
};

// A list of residual sublayers, which is one block.
class Layer {
 public:
  // Adds its parameters to the builder's units, and its block to the layout.
  Layer(const UnitBuilder& builder, const LayerSpec& spec, int64_t hidden, RopeTables& tables);

  bool decodes_without_host(const at::TensorOptions& options) const;  // as in Sublayer

  // As in TrainingPass.
  at::Tensor forward(const Call& call, const at::Tensor& input,
                     engine::SavedActivations& saved) const;
  void recompute(const Call& call, engine::SavedActivations& saved) const;
  at::Tensor backward(const Call& call, at::Tensor grad, engine::SavedActivations& saved) const;
  void serve(const Call& call, bool backward) const;  // as in Sublayer

 private:
  std::vector<Residual> residuals_;
};

}  // namespace sluice::nn
