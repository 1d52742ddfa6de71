#pragma once

#include <memory>
#include <numeric>
#include <optional>
#include <string>

#include "src/model/options.h"
#include "src/model/parts.h"

namespace sluice {

// RoPE's cosines and sines, made on first use and shared by the layers.
class RopeTable {
 public:
  RopeTable(Rope rope, int64_t positions) : rope_(std::move(rope)), positions_(positions) {}

  kernels::Rotation rotation(const MicroBatch& batch, bool inverse);

 private:
  Rope rope_;
  int64_t positions_;
  at::Tensor table_;
};

// From a layer's normed input to its attended values: the projection to queries, keys and values,
// Qwen3's norm of each head, RoPE, and attention itself.
class SelfAttention {
 public:
  // `rope` is null for a model with learned positions.
  SelfAttention(const UnitBuilder& builder, const ModelOptions& options,
                const Architecture::Layer& layer, std::shared_ptr<RopeTable> rope);

  // [tokens, (heads + 2 key/value heads) * head_dim]
  at::Tensor project(const BlockCall& call, const GemmOperand& input) const;
  kernels::Attended attend(const BlockCall& call, const at::Tensor& projected) const;

  // The gradient of `projected`.
  at::Tensor attend_backward(const BlockCall& call, const at::Tensor& grad_attended,
                             const at::Tensor& projected, const kernels::Attended& attended) const;
  const Linear& projection() const { return projection_; }
  // Of each key/value head, so that every member of a team gets equally many.
  int64_t copies_in(int team) const { return team / std::gcd<int64_t>(team, key_value_heads_); }

 private:
  struct HeadNorms {
    Normalization queries;
    Normalization keys;
  };

  kernels::Heads split(const at::Tensor& projected) const;
  kernels::Heads prepare(const BlockCall& call, const at::Tensor& projected) const;
  kernels::Heads to_own_heads(const Team& team, const kernels::Heads& heads) const;
  kernels::Heads differentiate(const BlockCall& call, const at::Tensor& grad_output,
                               const at::Tensor& projected, kernels::Attended attended) const;
  kernels::Attention settings(const BlockCall& call) const;

  int64_t heads_;
  int64_t key_value_heads_;
  Architecture::Layer layer_;
  std::string name_;
  float dropout_;
  bool deterministic_;
  Linear projection_;
  std::optional<HeadNorms> head_norms_;
  std::shared_ptr<RopeTable> rope_;
};

}  // namespace sluice
