#include "core/cuda_device.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>

#include "core/host.h"
#include "sluice/core/error.h"

namespace sluice {
namespace {

void check_cuda(cudaError_t status, const char* operation) {
  if (status != cudaSuccess) {
    throw Error("CUDA failed to ", operation, ": ", cudaGetErrorString(status));
  }
}

class CudaEvent final : public Event::State {
 public:
  // CUDA only measures between events, so an event's time comes from an earlier `anchor`'s. An
  // event with none is an anchor: it is waited for at once, and reads the host's clock.
  CudaEvent(cudaStream_t stream, std::shared_ptr<CudaEvent> anchor) : anchor_(std::move(anchor)) {
    // A waiting thread sleeps instead of spinning, because the update needs its core.
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, anchor_ ? cudaEventBlockingSync : 0U),
               "create an event");
    event_.reset(event);
    check_cuda(cudaEventRecord(event, stream), "record an event");
    if (!anchor_) {
      CudaEvent::wait();
      anchor_time_ = seconds_now();
    }
  }

  void wait() override { check_cuda(cudaEventSynchronize(native()), "finish queued work"); }

  bool done() override {
    const cudaError_t status = cudaEventQuery(native());
    // "Not ready" is kept as the thread's last error, where a launch check would find it.
    if (status == cudaErrorNotReady) static_cast<void>(cudaGetLastError());
    return status != cudaErrorNotReady;
  }

  double time() override {
    if (!anchor_) return anchor_time_;
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, anchor_->native(), native()), "time an event");
    return anchor_->anchor_time_ + (milliseconds / 1e3);
  }

  cudaEvent_t native() const { return event_.get(); }

 private:
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
  std::shared_ptr<CudaEvent> anchor_;
  double anchor_time_ = 0;
};

class NativeStream {
 public:
  NativeStream() {
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
  }
  NativeStream(const NativeStream&) = delete;
  NativeStream& operator=(const NativeStream&) = delete;
  ~NativeStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

// LibTorch's allocator uses a stream for as long as it holds memory that was taken on it, which is
// beyond the end of a run. So a stream that it may see is never destroyed, and serves the next run.
std::shared_ptr<NativeStream> lasting_stream(int device) {
  static std::mutex mutex;
  static auto* const by_device = new std::map<int, std::vector<std::shared_ptr<NativeStream>>>;
  const std::lock_guard lock(mutex);
  auto& streams = (*by_device)[device];
  const auto idle = std::ranges::find(streams, 1, [](const auto& it) { return it.use_count(); });
  return idle != streams.end() ? *idle : streams.emplace_back(std::make_shared<NativeStream>());
}

// Renews the anchor, because an elapsed time is an fp32 and grows coarse.
class Clock {
 public:
  std::shared_ptr<CudaEvent> anchor() {
    constexpr double kLifetimeSeconds = 60;
    const std::lock_guard lock(mutex_);
    if (!anchor_ || seconds_now() - anchor_->time() > kLifetimeSeconds) {
      anchor_ = std::make_shared<CudaEvent>(idle_.get(), nullptr);
    }
    return anchor_;
  }

 private:
  std::mutex mutex_;
  NativeStream idle_;
  std::shared_ptr<CudaEvent> anchor_;
};

// Waits for its work before it goes.
class CudaStream final : public Stream {
 public:
  CudaStream(std::shared_ptr<Clock> clock, Delays delays,
             std::shared_ptr<NativeStream> stream = std::make_shared<NativeStream>())
      : clock_(std::move(clock)), stream_(std::move(stream)), delays_(delays) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override { cudaStreamSynchronize(stream_->get()); }

  DeviceKind kind() const override { return DeviceKind::kCuda; }

  void wait(const Event& event) override {
    if (const auto* on_gpu = dynamic_cast<const CudaEvent*>(event.state())) {
      check_cuda(cudaStreamWaitEvent(stream_->get(), on_gpu->native()), "order two streams");
    } else {
      event.wait();
    }
  }

  Event record() override {
    return Event(std::make_shared<CudaEvent>(stream_->get(), clock_->anchor()));
  }

  void copy(Buffer to, Buffer from) override {
    check(to.bytes() == from.bytes(), "copying ", from.bytes(), " bytes to ", to.bytes());
    if (to.empty() || to.data == from.data) return;
    check_cuda(cudaMemcpyAsync(to.data, from.data, to.bytes(), cudaMemcpyDefault, next()), "copy");
  }

  void fill(Buffer buffer, uint8_t byte) override {
    if (buffer.empty()) return;
    check_cuda(cudaMemsetAsync(buffer.data, byte, buffer.bytes(), next()), "fill a buffer");
  }

  // The native stream, after this piece of work's delay in test mode.
  cudaStream_t next() {
    if (delays_.next().count() > 0) {
      const auto pause = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(1)); };
      check_cuda(cudaLaunchHostFunc(stream_->get(), pause, nullptr), "delay a stream");
    }
    return stream_->get();
  }

 private:
  std::shared_ptr<Clock> clock_;
  std::shared_ptr<NativeStream> stream_;
  Delays delays_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    CudaDevice::attach_thread();
    clock_ = std::make_shared<Clock>();
  }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  int index() const override { return index_; }

  std::string name() const override {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index_), "describe the GPU");
    return static_cast<const char*>(properties.name);
  }

  int64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "measure free memory");
    return narrow<int64_t>(free);
  }

  MemoryHandle allocate(int64_t bytes) override {
    if (bytes == 0) return {};
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      throw Error("cannot take ", format_bytes(bytes),
                  " of GPU memory: ", format_bytes(free_bytes()),
                  " are free. Offload more, or use more ranks");
    }
    check_cuda(status, "allocate memory");
    MemoryHandle memory(data, cudaFree);
    CudaStream stream(clock_, {});
    stream.fill({data, bytes}, 0);
    stream.synchronize();
    return memory;
  }

  MemoryHandle pin(Buffer host) override {
    if (host.empty()) return {};
    check_cuda(cudaHostRegister(host.data, host.bytes(), cudaHostRegisterDefault),
               "pin host memory");
    return {host.data, cudaHostUnregister};
  }

  std::unique_ptr<Stream> make_stream(std::string_view name) override {
    return std::make_unique<CudaStream>(clock_, delays_for(name));
  }
  std::unique_ptr<Stream> make_caller_stream(std::string_view name) override {
    return std::make_unique<CudaStream>(clock_, delays_for(name), lasting_stream(index_));
  }
  void attach_thread() override { check_cuda(cudaSetDevice(index_), "select the GPU"); }

 private:
  int index_;
  std::shared_ptr<Clock> clock_;
};

}  // namespace

int count_cuda_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());
  return 0;
}

std::unique_ptr<Device> open_cuda_device(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw InputError("no GPU can be used: ", cudaGetErrorString(status),
                     status == cudaErrorInsufficientDriver
                         ? ". CUDA 13 needs NVIDIA's driver 580 or later. Install that"
                         : ". Check nvidia-smi and CUDA_VISIBLE_DEVICES",
                     ", or set train.device=cpu");
  }
  check(index < count, "GPU ", index, " of ", count, " was asked for");
  cudaDeviceProp gpu{};
  check_cuda(cudaGetDeviceProperties(&gpu, index), "describe the GPU");
  require_supported_gpu(static_cast<const char*>(gpu.name), gpu.major, gpu.minor);
  return std::make_unique<CudaDevice>(index);
}

cudaStream_t cuda_stream_of(Stream& stream) {
  check(stream.kind() == DeviceKind::kCuda, "GPU work was given a host stream");
  return dynamic_cast<CudaStream&>(stream).next();
}

void check_launch(const char* kernel) {
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw Error("CUDA failed to launch ", kernel, ": ", cudaGetErrorString(status));
  }
}

}  // namespace sluice
