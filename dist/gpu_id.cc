#include "dist/gpu_id.h"

#include <cuda_runtime_api.h>

#include "sluice/core/error.h"

namespace sluice {

GpuId gpu_id(int index) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index)) {
    throw Error("CUDA failed to describe GPU ", index, ": ", cudaGetErrorString(status));
  }
  return std::to_array(properties.uuid.bytes);
}

}  // namespace sluice
