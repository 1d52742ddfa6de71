#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

__global__ void normal_kernel(const float* radii, const float* cosines, RandomKey key,
                              int64_t first, int64_t count, float* to) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint64_t both = key.bits(first + i);
  to[i] = radii[both >> 40U] * cosines[both & 0xFFFFFFU];
}

}  // namespace

void draw_normals(Buffer factors, RandomKey key, int64_t first, Buffer pinned) {
  const float* radii = factors.as<float>();
  normal_kernel<<<narrow<unsigned>(ceil_div(pinned.elements, kBlock)), kBlock, 0,
                  cudaStreamPerThread>>>(radii, radii + factors.elements / 2, key, first,
                                         pinned.elements, pinned.as<float>());
  cudaStreamSynchronize(cudaStreamPerThread);  // its failure is the last error too
  check_launch("drawing random weights");
}

}  // namespace sluice::kernels::cuda
