#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "src/engine/groups.h"
#include "src/engine/jobs.h"
#include "src/engine/storage.h"
#include "src/engine/timeline.h"
#include "src/plan/hazards.h"

namespace sluice {
class Watchdog;
}  // namespace sluice

namespace sluice::engine {

// A driver's part of a schedule: the operations that make and use LibTorch's tensors.
class Compute {
 public:
  struct Swap {
    Extent tensor;
    Extent slot;
  };

  virtual ~Compute() = default;

  // kForward, kLoss, kRecompute, kBackward, kDrop or kReserve.
  virtual void run(const plan::Operation& operation) = 0;
  // The copies that make up a kSwapOut or a kSwapIn.
  virtual std::vector<Swap> swaps(const plan::Operation& operation) = 0;
};

// Runs schedules: it submits each operation to its queue, behind what it conflicts with.
//
// One thread calls it. That thread issues every collective and runs the blocks, which on a GPU
// only launches their kernels. So run() returns while work is still under way.
class Executor {
 public:
  // What a schedule works on, beside the storage.
  struct Inputs {
    Compute* compute = nullptr;
    std::shared_ptr<const StepDecision> decision;
    std::function<void()> before_update;  // called before each is submitted; may be null
    std::function<Job()> snapshot;        // makes the job of a kSnapshot
  };

  // `watchdog` may be null.
  Executor(const plan::ModelLayout& model, const plan::Plan& plan, const Storage& storage,
           Device& device, const Groups& groups, Watchdog* watchdog);

  void run(const plan::Schedule& schedule, const Inputs& inputs);
  // Waits for everything that has been submitted.
  void synchronize();

  // Outside any schedule, once synchronize() has returned: makes `whole` all shards, of which this
  // rank has `shard`.
  Event gather(Buffer whole, const Extent& shard);
  // For a block that is running, in their turn on the compute stream: Communicator::all_to_all() in
  // its sequence-parallel group, and Communicator::exchange() with the other experts' ranks.
  void all_to_all(Buffer to, Buffer from);
  void exchange(std::span<const Buffer> to, std::span<const Buffer> from);

  // What this rank has received so far in collectives.
  int64_t collective_bytes() const { return collective_bytes_; }

  Stream& compute() { return *compute_; }
  Pipeline& transfer_lanes() { return transfer_lanes_; }
  Timeline& timeline() { return timeline_; }

 private:
  using Waits = std::vector<plan::Hazards<Timeline::Mark>::Wait>;

  Communicator* group_of(plan::Queue queue) const;  // null unless it is one of collectives
  Stream& stream_of(plan::Queue queue);
  Event run_on_stream(const plan::Operation& operation, const Waits& waits, const Inputs& inputs);
  Event run_on_lanes(const plan::Operation& operation, const Waits& waits, const Inputs& inputs);
  Stall stall_of(const plan::Operation& operation) const;

  const plan::ModelLayout& model_;
  const Storage& storage_;
  Device& device_;
  const Groups& groups_;
  Watchdog* watchdog_;
  std::unique_ptr<Stream> compute_;
  std::unique_ptr<Stream> to_device_;
  std::unique_ptr<Stream> to_host_;
  std::unique_ptr<Stream> accumulate_;
  Pipeline update_lanes_;
  Pipeline transfer_lanes_;
  plan::Hazards<Timeline::Mark> hazards_;
  Timeline timeline_;
  int64_t collective_bytes_ = 0;
};

}  // namespace sluice::engine
