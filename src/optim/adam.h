// The update: one fused pass that scales the gradient, applies Adam and writes the weights.
#pragma once

#include <cstdint>

#include "sluice/core/buffer.h"
#include "sluice/core/random.h"
#include "sluice/core/stream.h"
#include "sluice/optim/config.h"

namespace sluice::optim {

// What all the parameters of one update share.
struct AdamStep {
  OptimizerConfig config;
  int64_t number = 1;  // counts applied updates, this one included
  double lr = 0;
  float gradient_scale = 1;  // clipping, and undoing the loss scale
};

// Slices of the same parameters of one unit, all in the memory of the stream that updates them.
// state.h has their types.
struct AdamSlices {
  Buffer weights;
  Buffer remainder;
  Buffer first_moment;
  Buffer second_moment;
  Buffer gradient;      // fp32, or bf16 unless the weights are fp16; only read
  int64_t decayed = 0;  // weight decay applies to this many elements, from the first on

  // For compact state, which comes in whole groups.
  Buffer first_scales;
  Buffer second_scales;
  RandomKey rounding;  // of this unit and this update
  int64_t first = 0;   // where in the unit the slices start
};

// Queues the update on `stream`: SIMD code on one host thread, or a CUDA kernel. Every instruction
// set gives the same bits, however a shard is cut into slices.
void adam_update(const AdamStep& step, const AdamSlices& slices, Stream& stream);

}  // namespace sluice::optim
