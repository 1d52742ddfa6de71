#include "src/runtime/libtorch.h"

#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <torch/headeronly/version.h>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/kernels/tensor.h"

#ifdef SLUICE_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace sluice::runtime {
namespace {

// LibTorch keeps no statistics for the CPU.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    static auto* const allocator = new CountingAllocator;  // tensors may be freed during exit
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0 && posix_memalign(&data, c10::gAlignment, bytes) != 0) {
      throw Error("cannot take ", format_bytes(narrow<int64_t>(bytes)), " for a tensor. Lower ",
                  "memory.device_budget or train.micro_batch");
    }
    const int64_t now = held_ += size_of_block(data);
    for (int64_t seen = peak_; seen < now && !peak_.compare_exchange_weak(seen, now);) {
    }
    return {data, data, &release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  int64_t peak() const { return peak_; }
  void reset_peak() { peak_ = held_.load(); }

 private:
  static int64_t size_of_block(void* data) {
    return static_cast<int64_t>(malloc_usable_size(data));
  }
  static void release(void* data) {
    instance().held_ -= size_of_block(data);
    std::free(data);
  }

  std::atomic<int64_t> held_ = 0;
  std::atomic<int64_t> peak_ = 0;
};

}  // namespace

std::string libtorch_version() { return TORCH_VERSION; }

void prepare_process() {
  // Streams beyond the default of 8 would share hardware queues, and wait for each other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  // Tensors of changing sizes would otherwise strand memory that the plan counts on.
  if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr) {
    setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", /*replace=*/0);
  }
  c10::SetCPUAllocator(&CountingAllocator::instance(), /*priority=*/1);
}

void end_process(int status) {
  // A GPU's profilers and the leak checker write their reports at exit.
  const bool may_be_watched = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr ||
                              dlsym(RTLD_DEFAULT, "__lsan_do_leak_check") != nullptr;
  if (may_be_watched || std::fflush(nullptr) != 0) std::exit(status);
  std::quick_exit(status);
}

void prepare_libtorch(const Device& device, int threads) {
  if (std::getenv("OMP_NUM_THREADS") == nullptr) at::set_num_threads(threads);
  at::empty({1}, kernels::torch_device(device));  // starts a GPU's allocator
}

void reset_peak_tensor_bytes(const Device& device) {
  kernels::release_cached_memory(device);
  CountingAllocator::instance().reset_peak();
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) {
    c10::cuda::CUDACachingAllocator::resetPeakStats(kernels::torch_device(device).index());
  }
#endif
}

std::shared_ptr<void> cap_tensor_bytes([[maybe_unused]] const Device& device,
                                       [[maybe_unused]] int64_t bytes) {
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    const c10::DeviceIndex index = kernels::torch_device(device).index();
    const auto total = static_cast<double>(at::cuda::getDeviceProperties(index)->totalGlobalMem);
    const int64_t held = allocator::getDeviceStats(index).reserved_bytes[0].current;
    const double earlier = allocator::getMemoryFraction(index);
    allocator::setMemoryFraction(std::min(earlier, static_cast<double>(held + bytes) / total),
                                 index);
    return {nullptr, [=](void* /*unused*/) { allocator::setMemoryFraction(earlier, index); }};
  }
#endif
  return nullptr;
}

int64_t peak_tensor_bytes([[maybe_unused]] const Device& device) {
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda) {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(kernels::torch_device(device).index())
        .reserved_bytes[0]
        .peak;
  }
#endif
  return CountingAllocator::instance().peak();
}

}  // namespace sluice::runtime
