#pragma once

#include <atomic>
#include <chrono>
#include <span>
#include <vector>

#include "sluice/core/buffer.h"

namespace sluice {

// Moves host bytes between the ranks that a launcher has started. Thread safe.
class Transport {
 public:
  using Clock = std::chrono::steady_clock;

  // Messages match only within a channel, in order. One thread at a time may exchange on it.
  struct Channel {
    int tag = 0;
    std::atomic<Clock::time_point> deadline = Clock::time_point::max();  // any thread may move it
  };

  // How long a rank that has failed waits for the others, which may have failed with it.
  static constexpr std::chrono::seconds kGrace{3};

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The ranks on this node, this one included, in order.
  virtual std::vector<int> node_ranks() const = 0;

  // All ranks must open their channels in the same order.
  Channel open_channel() { return {.tag = channels_++}; }

  // Receives `to[r]` from every other rank r and sends it `from[r]`, skipping empty buffers. Each
  // must be under 2 GiB. If one exchange throws, so do all later ones.
  virtual void exchange(const Channel& channel, std::span<const Buffer> to,
                        std::span<const Buffer> from) = 0;

  // Has the launcher end every rank. This one must exit if it returns.
  virtual void abort(int exit_status) = 0;

 private:
  std::atomic<int> channels_ = 0;
};

}  // namespace sluice
