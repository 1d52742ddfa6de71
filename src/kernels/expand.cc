#include "src/kernels/expand.h"

#include <algorithm>
#include <array>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "src/kernels/cuda/launch.h"
#include "src/kernels/tensor.h"

namespace sluice::kernels {
namespace {

void expand_on_host(formats::Packing packing, Buffer blocks, Buffer values) {
  constexpr int64_t kPiece = 4 * kKiB;
  at::parallel_for(0, ceil_div(values.elements, kPiece), 16, [&](int64_t begin, int64_t end) {
    std::array<float, kPiece> memory{};
    for (int64_t first = begin * kPiece; first < end * kPiece; first += kPiece) {
      const Buffer exact{memory.data(), std::min(kPiece, values.elements - first), DType::kFp32};
      formats::expand(packing,
                      blocks.slice(formats::packed_bytes(packing, first),
                                   formats::packed_bytes(packing, exact.elements)),
                      exact);
      convert(values.slice(first, exact.elements), exact);
    }
  });
}

}  // namespace

at::Tensor expand(formats::Packing packing, Buffer blocks, at::IntArrayRef shape, DType dtype,
                  at::Device device) {
  const bool is_transposed = packing == formats::Packing::kMxfp4;
  std::vector<int64_t> stored = shape.vec();
  if (is_transposed) std::swap(stored.end()[-2], stored.back());
  const at::Tensor values = at::empty(stored, at::TensorOptions(scalar_type(dtype)).device(device));
  if (!device.is_cuda()) {
    expand_on_host(packing, blocks, buffer_of(values));
  } else if constexpr (cuda::kBuilt) {
    cuda::expand(packing, blocks, buffer_of(values));
  }
  return is_transposed ? values.mT() : values;
}

}  // namespace sluice::kernels
