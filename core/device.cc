#include "sluice/core/device.h"

#include <sys/mman.h>

#include "core/host.h"
#include "core/host_stream.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"

#ifdef SLUICE_WITH_CUDA
#include "core/cuda_device.h"
#endif

namespace sluice {
namespace {

class CpuDevice final : public Device {
 public:
  DeviceKind kind() const override { return DeviceKind::kCpu; }
  int index() const override { return 0; }
  std::string name() const override { return "CPU"; }

  int64_t free_bytes() const override { return available_host_bytes(); }

  MemoryHandle allocate(int64_t bytes) override { return map_host_memory(bytes); }
  MemoryHandle pin(Buffer /*host*/) override { return {}; }

  std::unique_ptr<Stream> make_stream(std::string_view name) override {
    return std::make_unique<HostStream>(HostStream::Runs::kOnWorker, delays_for(name));
  }
  std::unique_ptr<Stream> make_caller_stream(std::string_view name) override {
    return std::make_unique<HostStream>(HostStream::Runs::kOnCaller, delays_for(name));
  }
  void attach_thread() override {}
};

std::unique_ptr<Device> open_gpu([[maybe_unused]] int index) {
#ifdef SLUICE_WITH_CUDA
  return open_cuda_device(index);
#else
  throw InputError("this build of Sluice has no CUDA back end. Set train.device=cpu, or install ",
                   "the CUDA 13 toolkit and build again");
#endif
}

}  // namespace

MemoryHandle map_host_memory(int64_t bytes) {
  if (bytes == 0) return {};
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw Error("cannot take ", format_bytes(bytes), " of host memory: ", errno_text(),
                ". Use more nodes, or a machine with more memory");
  }
  madvise(data, bytes, MADV_HUGEPAGE);  // only a hint
  return {data, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

std::unique_ptr<Device> Device::open(DeviceKind kind, int index,
                                     std::optional<uint64_t> chaos_seed) {
  std::unique_ptr<Device> device =
      kind == DeviceKind::kCpu ? std::make_unique<CpuDevice>() : open_gpu(index);
  device->chaos_seed_ = chaos_seed;
  return device;
}

int Device::count_gpus() {
#ifdef SLUICE_WITH_CUDA
  return count_cuda_devices();
#else
  return 0;
#endif
}

}  // namespace sluice
