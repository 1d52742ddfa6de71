// Finishing gradients: adding up sweeps, rounding, and the global norm.
#pragma once

#include "sluice/core/buffer.h"
#include "sluice/core/stream.h"

namespace sluice::optim {

// One pass over equally long buffers, all in the memory of the stream that runs it.
struct GradientAccumulation {
  Buffer part;       // fp32: one sweep's reduced gradient; only read, unless it is also `sum`
  Buffer sum;        // fp32, or bf16 (rounded to nearest even) if not `add`
  bool add = false;  // sum += part, instead of sum = part
  // Empty, or one fp64 to which the squared norm of `sum`, as stored, is added atomically. It turns
  // non-finite exactly if an element is, so it serves as the overflow flag too.
  Buffer squared_norm;
};

void accumulate_gradient(const GradientAccumulation& work, Stream& stream);

// What torch.nn.utils.clip_grad_norm_ multiplies gradients by. 1 if `clip_norm` is 0.
float clip_scale(float norm, double clip_norm);

}  // namespace sluice::optim
