#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>

#include "sluice/core/buffer.h"
#include "sluice/core/event.h"
#include "sluice/core/random.h"

namespace sluice {

enum class DeviceKind : uint8_t { kCpu, kCuda };
constexpr auto enum_names(DeviceKind /*tag*/) { return std::array{"cpu", "cuda"}; }

// A queue of work that runs in order, beside other streams. One thread at a time may submit to it.
// Buffers must stay alive until an event recorded after their use is done.
//
// kind() tells the implementation: a HostStream for kCpu, a CudaStream for kCuda.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual DeviceKind kind() const = 0;

  // Later work starts only after `event`. A GPU cannot wait for a host thread, so in that one case
  // the caller blocks instead.
  virtual void wait(const Event& event) = 0;
  // An event that is done when all work submitted so far is.
  virtual Event record() = 0;

  // Between buffers of equal bytes. A CudaStream takes any mix of host and device memory.
  virtual void copy(Buffer to, Buffer from) = 0;
  virtual void fill(Buffer buffer, uint8_t byte) = 0;

  void synchronize() { record().wait(); }
};

// Filling with this byte makes a NaN in every floating-point type.
inline constexpr uint8_t kPoisonByte = 0xFF;

// Test mode: seeded pauses before a stream's work, which turn a missing wait into a wrong result.
class Delays {
 public:
  Delays() = default;
  explicit Delays(RandomKey key) : key_(key) {}

  // Mostly zero, and always zero for a default Delays.
  std::chrono::microseconds next() {
    const uint64_t bits = key_ ? key_->bits(drawn_++) : 1;
    return std::chrono::microseconds(bits % 4 == 0 ? (bits >> 2U) % 3000 : 0);
  }

 private:
  std::optional<RandomKey> key_;
  uint64_t drawn_ = 0;
};

}  // namespace sluice
