// Running a stage with values that are not its own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sluice/model/stage.h"

namespace sluice::api {

// While it lives, `members` hold `values`. Afterwards they hold what they had.
class ParameterSwap {
 public:
  ParameterSwap(std::span<const Stage::Member> members, std::span<const at::Tensor> values);
  ParameterSwap(const ParameterSwap&) = delete;
  ParameterSwap& operator=(const ParameterSwap&) = delete;
  ~ParameterSwap();

 private:
  std::span<const Stage::Member> members_;
  std::vector<at::Tensor> own_;
};

// Its forward on a copy of `input`, with the device's generator at `seed` for that long. It is an
// InputError if the stage changes a buffer, or returns other than floating-point rows.
at::Tensor call_stage(const Stage& stage, const at::Tensor& input, uint64_t seed);

struct StageTrial {
  at::Tensor output;
  int64_t held_bytes = 0;  // of the tensors that autograd keeps, and the output
};

// As call_stage(), under autograd. It compares the buffers' values too, which waits for the device.
StageTrial try_stage(const Stage& stage, const at::Tensor& input);

}  // namespace sluice::api
