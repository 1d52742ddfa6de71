// A program's own modules and loss, as the engine runs them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "sluice/core/random.h"
#include "sluice/library/sharded_model.h"
#include "src/api/stage_call.h"
#include "src/engine/pass.h"

namespace sluice::api {

// Floating-point numbers take the model's precision; indices stay as they are.
at::Tensor for_compute(const at::Tensor& tensor, at::Device device, DType precision);

// Where one of a stage's parameters lives.
struct ParameterRef {
  plan::ParameterId id;
  std::vector<int64_t> shape;  // a layout has no scalars
};

// A stage as a block. It saves only its input, and its backward runs it again under autograd, with
// the same `seed` for its random numbers. Between calls its parameters are empty.
class StageBlock {
 public:
  // Adds the block to `layout`, with the sizes of a `trial` on `example`.
  StageBlock(plan::ModelLayout& layout, Stage stage, std::vector<ParameterRef> refs,
             const at::Tensor& example, const StageTrial& trial);

  const std::string& name() const { return stage_.name; }
  at::Tensor forward(const engine::BlockCall& call, const at::Tensor& input, uint64_t seed) const;
  // Returns the gradient of `input`, if that requires one.
  at::Tensor backward(const engine::BlockCall& call, const at::Tensor& grad_output,
                      const at::Tensor& input, uint64_t seed) const;

 private:
  std::vector<at::Tensor> weights(const engine::BlockCall& call) const;

  Stage stage_;
  std::vector<ParameterRef> refs_;
  int64_t output_bytes_per_row_;
};

// The last block, in which a pass takes its loss.
plan::BlockLayout describe_loss(const at::Tensor& example_output);

// The stages on a rank's rows. With no Training it collects their outputs.
class StagePass final : public engine::TrainingPass {
 public:
  struct Training {
    const Loss& loss;
    at::Tensor targets;  // may be undefined
    int64_t all_rows;    // of all ranks
    double loss_scale;
    RandomKey random;
  };

  StagePass(std::span<const StageBlock> stages, at::Tensor inputs, int64_t micro_batch,
            std::optional<Training> training = std::nullopt)
      : stages_(stages),
        inputs_(std::move(inputs)),
        micro_batch_(micro_batch),
        training_(std::move(training)) {}

  std::vector<int64_t> micro_batch_sizes() const override;
  at::Tensor forward(const engine::BlockCall& call, const at::Tensor& input,
                     engine::SavedActivations& saved) override;
  at::Tensor finish(const engine::BlockCall& call, const at::Tensor& input) override;
  void recompute(const engine::BlockCall& /*call*/, engine::SavedActivations& /*saved*/) override {}
  at::Tensor backward(const engine::BlockCall& call, const at::Tensor& grad_output,
                      engine::SavedActivations& saved) override;

  // This rank's part of the mean.
  double loss() const { return loss_.defined() ? loss_.item<double>() : 0; }
  const std::vector<at::Tensor>& outputs() const { return outputs_; }  // fp32, on the host

 private:
  at::Tensor rows_of(const engine::BlockCall& call, const at::Tensor& all) const;
  at::Tensor first_input(const engine::BlockCall& call) const;
  uint64_t seed(const engine::BlockCall& call) const;

  std::span<const StageBlock> stages_;
  at::Tensor inputs_;
  int64_t micro_batch_;
  std::optional<Training> training_;
  at::Tensor loss_;
  std::vector<at::Tensor> outputs_;
};

}  // namespace sluice::api
