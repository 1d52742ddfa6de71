#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sluice/dist/communicator.h"
#include "src/engine/jobs.h"
#include "src/engine/storage.h"
#include "src/engine/timeline.h"
#include "src/plan/hazards.h"

namespace sluice {

class Activations;
class Watchdog;

// Runs schedules: it submits each operation to its queue, behind what it conflicts with.
//
// One thread calls it. That thread issues every collective and runs the blocks, which on a GPU
// only launches their kernels. So run() returns while work is still under way.
class Executor {
 public:
  // What a schedule works on, beside the storage.
  struct Inputs {
    Activations* activations = nullptr;
    std::shared_ptr<const StepDecision> verdict;
    std::function<void()> before_update;  // called before each is submitted; may be null
  };

  // `watchdog` may be null.
  Executor(const ModelLayout& model, const Plan& plan, const Storage& storage, Device& device,
           Communicator& group, Watchdog* watchdog);

  // The schedule must outlive this object.
  void run(const Schedule& schedule, const Inputs& inputs);
  // Waits for everything that has been submitted.
  void synchronize();

  // Outside any schedule, once synchronize() has returned: makes `whole` all ranks' `shard`.
  Event gather(Buffer whole, const Extent& shard);
  // For a block that is running: Communicator::all_to_all() in its turn on the compute stream.
  void all_to_all(Buffer to, Buffer from);

  // What this rank has received so far in collectives.
  int64_t collective_bytes() const { return collective_bytes_; }

  Stream& compute() { return *compute_; }
  Pipeline& transfer_lanes() { return transfer_lanes_; }
  Timeline& timeline() { return timeline_; }

 private:
  using Waits = std::vector<Hazards<Timeline::Mark>::Wait>;

  Stream& stream_of(Queue queue);
  Event run_on_stream(const Operation& operation, const Waits& waits, const Inputs& inputs);
  Event run_on_lanes(const Operation& operation, const Waits& waits, const Inputs& inputs);
  Stall stall_of(const Operation& operation) const;

  const ModelLayout& model_;
  const Storage& storage_;
  Device& device_;
  Communicator& group_;
  Watchdog* watchdog_;
  std::unique_ptr<Stream> compute_;
  std::unique_ptr<Stream> to_device_;
  std::unique_ptr<Stream> to_host_;
  std::unique_ptr<Stream> fold_;
  Pipeline update_lanes_;
  Pipeline transfer_lanes_;
  Hazards<Timeline::Mark> hazards_;
  Timeline timeline_;
  int64_t collective_bytes_ = 0;
};

}  // namespace sluice
