// The swap pipeline: runs a function over arrays that may rest on any tier.
//
// A job is cut into chunks, which lanes take from one queue. A lane is a thread with a little
// staging memory. It brings in the operands that are not at its site, runs the kernel there, and
// sends back those that changed. While one lane computes, others read ahead or write behind, across
// the ends of jobs, so disk, PCIe and cores are busy together and no chunk size can be too small.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/offload/extent.h"

namespace sluice {

class CopyStream;
class Lane;
class SwapStore;

struct PipelineShape {
  static constexpr int64_t kMinLaneBytes = 128 * kKiB;

  int host_lanes = 0;                  // they run kernels on their own thread
  int device_lanes = 0;                // they run kernels on a stream of the device
  int64_t lane_bytes = kMinLaneBytes;  // a chunk of all operands together; whole pages
  // Whether any operand is away from the lanes that work on it. A device lane reaches the disk
  // through host memory.
  bool host_lanes_stage = false;
  bool device_lanes_stage = false;
  bool device_lanes_use_disk = false;

  int64_t staging_bytes(Tier tier) const;
};

// One of a job's arrays. An empty side is not read, or not written; if both are given, they are the
// same extent, or the job copies.
struct Operand {
  Extent from;
  Extent to;
  bool read_ahead = false;  // see Job::before_read_ahead
  int64_t group = 1;        // the job's elements for each of its own: a power of two
};

struct Job {
  enum class Sites : uint8_t { kHost, kDevice, kEither };

  // Gets a chunk of each operand, from element `first` on, in the memory that `stream` works on.
  using Kernel = std::function<void(std::span<const Buffer> chunks, int64_t first, Stream& stream)>;

  std::vector<Operand> operands;  // equally long, but for grouped and wholly empty ones
  Sites sites = Sites::kHost;
  Kernel kernel;  // may be null
  std::vector<Event> after;
  // Operands marked read_ahead may leave the disk once these are done, without waiting for `after`.
  std::vector<Event> before_read_ahead;
  // Hears of a chunk's failure at once, for kernels that wait for each other. May be null.
  std::function<void(const std::exception_ptr&)> on_failure;
};

// Jobs start in the order of submission, so one may wait for any that was submitted before it, to
// this pipeline or another. Thread safe.
class Pipeline {
 public:
  // The staging extents have the shape's sizes. `store` may be null if no operand is on disk.
  Pipeline(const std::string& name, Device& device, const PipelineShape& shape,
           const Extent& host_staging, const Extent& device_staging, SwapStore* store);
  ~Pipeline();  // finishes the submitted jobs first

  // The event throws what the kernel, a transfer or an awaited event threw.
  Event submit(Job job);
  Event copy(const Extent& to, const Extent& from, std::vector<Event> after = {});

 private:
  struct Progress;

  void serve(Lane& lane, const std::stop_token& stop);

  std::string name_;
  Device& device_;
  PipelineShape shape_;
  std::unique_ptr<CopyStream> to_host_;
  std::unique_ptr<CopyStream> to_device_;
  std::vector<std::unique_ptr<Lane>> lanes_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::shared_ptr<Progress>> queue_;  // jobs with chunks that no lane has taken
  std::vector<std::jthread> threads_;
};

}  // namespace sluice
