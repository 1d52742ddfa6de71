#include "src/kernels/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>

#include "sluice/core/error.h"
#include "src/kernels/cuda/launch.h"

#ifdef SLUICE_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "core/cuda_device.h"
#endif

namespace sluice::kernels {
namespace {

// In the order of DType.
constexpr std::array kScalarTypes{at::kFloat, at::kBFloat16, at::kHalf, at::kDouble,
                                  at::kShort, at::kInt,      at::kLong, at::kByte};

}  // namespace

at::ScalarType scalar_type(DType dtype) { return kScalarTypes.at(static_cast<size_t>(dtype)); }

at::Device torch_device(const Device& device) {
  if (device.kind() == DeviceKind::kCpu) return at::kCPU;
  return {at::kCUDA, narrow<at::DeviceIndex>(device.index())};
}

at::Tensor tensor_over(Buffer buffer, at::IntArrayRef shape, at::Device device) {
  check(c10::multiply_integers(shape) == buffer.elements, "a shape does not match its buffer");
  return at::for_blob(buffer.data, shape)
      .options(at::TensorOptions(scalar_type(buffer.dtype)).device(device))
      .target_device(device)
      .make_tensor();
}

Buffer buffer_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const bool is_fp8 = at::isFloat8Type(tensor.scalar_type());
  const auto* type = std::ranges::find(kScalarTypes, is_fp8 ? at::kByte : tensor.scalar_type());
  check(type != kScalarTypes.end() && tensor.is_contiguous(), "a tensor is not a plain buffer");
  return {tensor.data_ptr(), tensor.numel(), static_cast<DType>(type - kScalarTypes.begin())};
}

at::Tensor upload_bytes(const void* data, int64_t elements, at::ScalarType type,
                        at::Device device) {
  const at::Tensor on_host = at::empty({elements}, type);
  if (elements > 0) std::memcpy(on_host.data_ptr(), data, on_host.nbytes());
  return on_host.to(device);
}

void release_cached_memory([[maybe_unused]] const Device& device) {
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) c10::cuda::CUDACachingAllocator::emptyCache();
#endif
}

struct ComputeScope::Guards {
  c10::NoGradGuard no_grad;
  c10::OptionalStreamGuard stream;
};

ComputeScope::ComputeScope([[maybe_unused]] const Device& device, [[maybe_unused]] Stream& stream)
    : guards_(std::make_unique<Guards>()) {
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) {
    guards_->stream.reset_stream(
        c10::cuda::getStreamFromExternal(cuda_stream_of(stream), torch_device(device).index()));
  }
#endif
}

ComputeScope::~ComputeScope() = default;

#ifdef SLUICE_WITH_CUDA
CUstream_st* cuda::current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }
#endif

}  // namespace sluice::kernels
