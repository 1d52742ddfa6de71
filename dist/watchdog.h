#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "sluice/core/device.h"
#include "sluice/core/event.h"
#include "sluice/dist/communicator.h"
#include "sluice/dist/world.h"

namespace sluice {

// Ends a job that hangs, with exit status 1 and one message that names the step, the operation and,
// where it can be known, the rank. Thread safe.
//
// A thread on each rank trades heartbeats with the first rank's; none issues a collective. The job
// hangs if a rank's heartbeat stops for the timeout, or if no rank makes progress for that long.
// So a rank may wait without limit for another that is working. Until the first rank has made a
// note, only heartbeats count.
//
// Heartbeats travel by MPI. Under torchrun it does nothing: that launcher watches the processes,
// and its transport limits each wait.
class Watchdog {
 public:
  // Every rank makes one, in the same order with World::connect(). It must not outlive `world`.
  Watchdog(World& world, std::chrono::duration<double> timeout);
  // Keeps watch until every rank has come here. While an exception unwinds, it waits only briefly.
  ~Watchdog();

  // This rank has made progress, and turns to `what`: "saving a checkpoint".
  void note(int64_t step, std::string what);
  // An operation of the last noted step has been submitted, and its end will be progress. A thread
  // that feeds a GPU runs far ahead, so a message names the oldest unfinished operation if there
  // is one. Finished ones are let go within a second.
  void track(std::string what, Event done);

  // Polls `group` for failures that no call reports, and uses it to tell which rank is late. Call
  // it before tracking any of `device`'s events. Both must outlive the watchdog.
  void watch(Device& device, const Communicator& group);

  // Runs on the rank that reports, with the message, and has a few seconds before the job ends.
  // That is the first rank, unless that one is silent or another finds the failure.
  void set_last_action(std::function<void(const std::string& message)> action);

 private:
  class Patrol;
  std::unique_ptr<Patrol> patrol_;
};

}  // namespace sluice
