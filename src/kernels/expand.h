#pragma once

#include <ATen/core/Tensor.h>

#include "src/formats/packing.h"

namespace sluice::kernels {

// The values of packed `blocks`, as a new tensor on the same `device`. For MXFP4 it is the
// transpose of a contiguous one.
at::Tensor expand(formats::Packing packing, Buffer blocks, at::IntArrayRef shape, DType dtype,
                  at::Device device);

}  // namespace sluice::kernels
