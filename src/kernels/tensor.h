// The bridge between Sluice's buffers and streams and LibTorch's tensors.
#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "sluice/core/buffer.h"
#include "sluice/core/device.h"

namespace sluice::kernels {

at::ScalarType scalar_type(DType dtype);
at::Device torch_device(const Device& device);

// A tensor over `buffer`, which it does not own.
at::Tensor tensor_over(Buffer buffer, at::IntArrayRef shape, at::Device device);
// The elements of a contiguous tensor, with fp8 codes as bytes. Empty for an undefined one.
Buffer buffer_of(const at::Tensor& tensor);

at::Tensor upload_bytes(const void* data, int64_t elements, at::ScalarType type, at::Device device);

// Copies between a vector and a tensor of one dimension. Both wait for the copy.
template <class T>
at::Tensor upload(const std::vector<T>& values, at::Device device) {
  return upload_bytes(values.data(), std::ssize(values), c10::CppTypeToScalarType<T>::value,
                      device);
}
template <class T>
std::vector<T> download(const at::Tensor& tensor) {
  const at::Tensor on_host = tensor.to(at::kCPU, c10::CppTypeToScalarType<T>::value).contiguous();
  return {on_host.const_data_ptr<T>(), on_host.const_data_ptr<T>() + on_host.numel()};
}

// Gives back the GPU memory that LibTorch holds for no tensor.
void release_cached_memory(const Device& device);

// While it lives, this thread's LibTorch operators and Sluice's kernels run on `stream`, with
// autograd off.
class ComputeScope {
 public:
  ComputeScope(const Device& device, Stream& stream);
  ~ComputeScope();

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

}  // namespace sluice::kernels
