#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "sluice/core/stream.h"

namespace sluice {

// Owns memory, or a lock on it, until destroyed.
using MemoryHandle = std::unique_ptr<void, std::function<void(void*)>>;

// Zeroed, page-aligned host memory straight from the kernel, on huge pages where it has them.
MemoryHandle map_host_memory(int64_t bytes);

// What one rank computes on: a GPU, or the CPU standing in for one. Thread safe.
class Device {
 public:
  // With a `chaos_seed`, the device is in test mode: its streams pause at random, and the engine
  // fills buffers with NaN as it releases them.
  static std::unique_ptr<Device> open(DeviceKind kind, int index = 0,
                                      std::optional<uint64_t> chaos_seed = std::nullopt);
  // Zero in a build without CUDA, and on a machine without a driver.
  static int count_gpus();

  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  virtual int index() const = 0;
  virtual std::string name() const = 0;
  virtual int64_t free_bytes() const = 0;

  // Zeroed device memory, aligned to 256 bytes or more.
  virtual MemoryHandle allocate(int64_t bytes) = 0;
  // Lets the device copy to and from this host memory asynchronously.
  virtual MemoryHandle pin(Buffer host) = 0;

  // `name` seeds the stream's delays in test mode.
  virtual std::unique_ptr<Stream> make_stream(std::string_view name) = 0;
  // A stream for a thread that computes or waits itself: on the CPU it needs no thread of its own.
  virtual std::unique_ptr<Stream> make_caller_stream(std::string_view name) = 0;
  // Must be called by every thread, other than the opening one, before it uses a stream.
  virtual void attach_thread() = 0;

  bool chaotic() const { return chaos_seed_.has_value(); }
  Delays delays_for(std::string_view stream_name) const {
    return chaos_seed_ ? Delays(RandomKey(*chaos_seed_).with(stream_name)) : Delays();
  }

 private:
  std::optional<uint64_t> chaos_seed_;
};

}  // namespace sluice
