#pragma once

#include "sluice/core/device.h"

namespace sluice::runtime {

// The rate that MFU is a share of: the maker's figure for a GPU that Sluice knows, else that of a
// GEMM measured now.
double peak_flops(const Device& device, DType precision);

// The rate of a large GEMM, repeated for about `seconds`.
double measure_gemm_flops(const Device& device, DType precision, double seconds);

}  // namespace sluice::runtime
