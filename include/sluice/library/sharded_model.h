// ZeRO-3 for a program's own torch::nn::Modules, loss and loop. docs/library.md is the guide.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/core/error.h"
#include "sluice/library/model_builder.h"

namespace sluice {

// The mean over the rows that it is given, as LibTorch's losses are by default. `outputs` are fp32.
using Loss = std::function<at::Tensor(const at::Tensor& outputs, const at::Tensor& targets)>;

// Whole parameters by name, as fp32 on the host.
using Parameters = std::map<std::string, at::Tensor>;

// Equal on all ranks.
struct StepReport {
  double loss = 0;       // the mean over all ranks' rows
  double grad_norm = 0;  // unscaled, before clipping
  bool applied = false;  // not with a gradient that is not finite, or with no rows at all
};

// One thread uses it, and all but steps() and plan() are collective.
//
// Bad arguments are an InputError on every rank, and change nothing. What a stage or the loss
// throws passes through on that rank alone. The model is then of no further use, and the other
// ranks wait for this one until the program ends them.
class ShardedModel {
 public:
  // Plans the memory and takes it. What cannot fit is an InputError that says what would.
  // The builder and its modules are used up even then.
  explicit ShardedModel(ModelBuilder&& builder);
  ShardedModel(ShardedModel&& other) noexcept;
  ~ShardedModel();

  // Forward, backward and Adam, on this rank's rows: from none up to the options' `rows`. The
  // tensors may be on any device, and `targets` undefined. `lr` replaces the options' for this
  // step.
  StepReport step(const at::Tensor& inputs, const at::Tensor& targets, const Loss& loss,
                  std::optional<double> lr = std::nullopt);
  // The outputs for any number of this rank's rows, as fp32 on the host.
  at::Tensor predict(const at::Tensor& inputs);
  // A copy of the whole of "stage.parameter", as fp32 on the host.
  at::Tensor parameter(const std::string& name);
  // Gathers these parameters for `work` to read or to change in place, on every rank. The first
  // rank's values are then written back to the shards; Adam's moments stay. `work` must not use
  // the model. If it throws on any rank, all throw an Error, and nothing is written.
  void with_parameters(const std::vector<std::string>& names,
                       const std::function<void(const Parameters&)>& work);
  // Keeps all weights whole on the device while `work` runs, so that predict() moves none and needs
  // no other rank. If they do not fit, it warns, runs `work` as it would run anyway, and tells it
  // so. Nothing may change the weights meanwhile.
  void with_weights_gathered(const std::function<void(bool gathered)>& work);

  // Writes `folder`/checkpoints/step-N, whole or not at all, and then prunes older ones.
  void save(const std::filesystem::path& folder);
  // Loads the newest whole checkpoint in `folder`, or `folder` itself if it is one, whatever ranks
  // and memory saved it. Returns false if there is none, and throws if all are damaged.
  bool resume(const std::filesystem::path& folder);

  int64_t steps() const;     // taken so far, those before a resume included
  std::string plan() const;  // memory by tier, for people

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice
