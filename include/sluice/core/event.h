#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

namespace sluice {

// Seconds on the steady clock.
double seconds_now();

// A point in some asynchronous work. Cheap to copy, and thread safe.
//
// An event comes only from work that has already been submitted, so there is no way to wait for
// one that is not yet recorded (which CUDA would silently ignore). A default event is done.
class Event {
 public:
  class State {
   public:
    virtual ~State() = default;
    virtual void wait() = 0;
    virtual bool done() = 0;
    virtual double time() = 0;
  };

  Event() = default;
  explicit Event(std::shared_ptr<State> state) : state_(std::move(state)) {}

  // Blocks the calling thread. Throws what the work threw.
  void wait() const {
    if (state_) state_->wait();
  }
  // Whether wait() would return or throw at once.
  bool done() const { return !state_ || state_->done(); }

  // When it happened, on the clock of seconds_now(). It must be done. 0 for a default event.
  double time() const { return state_ ? state_->time() : 0; }

  // Done when all of `events` are. Streams treat it as a host thread's event.
  static Event all_of(const std::vector<Event>& events);

  State* state() const { return state_.get(); }

 private:
  std::shared_ptr<State> state_;
};

// The producing side of an event that a host thread completes.
class Promise {
 public:
  Promise();

  Event event() const;
  void finish(std::exception_ptr failure = nullptr) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace sluice
