#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "src/nn/context.h"

namespace sluice::nn {

// One projection of all of a layer's experts, with any adapters. Its rows are sorted by expert, and
// `all_ends` says where each one's end.
class GroupedLinear {
 public:
  enum class Which : uint8_t { kUp, kDown };

  GroupedLinear(const UnitBuilder& builder, const ExpertsSpec& spec, Which which);

  at::Tensor forward(const Call& call, const at::Tensor& input, const at::Tensor& all_ends) const;
  // As Linear's. `input` is undefined unless it is read.
  at::Tensor backward(const Call& call, const at::Tensor& grad_output, at::Tensor input,
                      const at::Tensor& all_ends) const;

  // [experts, outputs]. Adding it is the caller's work.
  const std::optional<plan::ParameterId>& bias() const { return bias_; }
  bool reads_input() const { return is_trained_ || has_adapters(); }
  bool has_adapters() const { return adapters_.has_value(); }
  const std::vector<int64_t>& sides() const { return sides_; }  // of all its matrices
  plan::Cost cost() const { return cost_; }
  // All matrices expanded, or their gradient in a micro-batch.
  int64_t matrix_bytes() const { return matrix_bytes_; }
  double bytes_per_micro_batch() const { return summed_bytes_; }

 private:
  struct Adapters {
    plan::ParameterId down;
    plan::ParameterId up;
    double scale;
  };

  void add_adapters(const UnitBuilder& builder, const std::string& module, int64_t inputs,
                    int64_t outputs);
  // This rank's experts, of a tensor that has them all. Only the matrices come as just those.
  static at::Tensor own_part(const Call& call, const at::Tensor& all) {
    const ExpertGroup* group = call.batch.experts;
    return group != nullptr ? all.chunk(group->size)[group->member] : all;
  }
  // Views of tensors like the matrices and the two adapters, as [own experts, inputs, outputs].
  at::Tensor oriented(const at::Tensor& stored) const { return transposed_ ? stored : stored.mT(); }
  at::Tensor as_down(const Call& call, const at::Tensor& stored) const {
    return own_part(call, stored.unflatten(0, {experts_, -1}).mT());
  }
  at::Tensor as_up(const Call& call, const at::Tensor& stored) const {
    return own_part(call, stored.unflatten(1, {-1, experts_}).permute({2, 1, 0}));
  }
  at::Tensor narrow_product(const Call& call, const at::Tensor& input,
                            const at::Tensor& ends) const;

  int64_t experts_;
  bool transposed_;
  std::vector<int64_t> sides_;
  bool is_trained_ = false;
  plan::ParameterId weight_;
  std::optional<plan::ParameterId> bias_;
  std::optional<Adapters> adapters_;
  plan::Cost cost_;
  int64_t matrix_bytes_ = 0;
  double summed_bytes_ = 0;
};

}  // namespace sluice::nn
