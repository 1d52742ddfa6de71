// When operations ran, and what compute waited for. It needs only each operation's end: one starts
// when it has been submitted, its queue is free and its waits are over.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "sluice/core/event.h"
#include "src/plan/schedule.h"

namespace sluice::engine {

enum class Stall : uint8_t {
  kWeights,  // on their way from the host
  kUpdate,
  kDisk,
  kRanks,
  kCopies,  // of gradients and activations
};
constexpr auto enum_names(Stall /*tag*/) {
  return std::array{"weights", "update", "disk", "ranks", "copies"};
}

// Seconds for which the compute queue stood idle, by Stall.
using Stalls = std::array<double, enum_names(Stall{}).size()>;

struct Span {
  const plan::Operation* operation;
  double start;
  double end;
};

class Timeline {
 public:
  struct Mark {
    Event done;
    int64_t number = -1;  // of the operation, if it is one
  };

  struct Entry {
    plan::Operation operation;
    Stall stall = Stall::kCopies;  // what waiting for it counts as
    std::vector<Mark> waits;
    double submitted = 0;
    Event done;
  };

  // Gets every operation's span once, a step or two after it ran.
  void observe(std::function<void(const Span&)> observer) { observer_ = std::move(observer); }

  Mark add(Entry entry);

  // The stalls since the last call. The compute queue must be idle.
  Stalls take_stalls();
  // Hands all remaining spans to the observer. Every operation must be done.
  void flush() { forget_before(first_ + std::ssize(entries_)); }

 private:
  void blame(const std::vector<Mark>& waits, double from, Stalls& stalls) const;
  void forget_before(int64_t number);

  std::function<void(const Span&)> observer_;
  std::deque<Entry> entries_;
  int64_t first_ = 0;    // the number of entries_[0]
  int64_t counted_ = 0;  // stalls before this number have been taken
  std::vector<Mark> holding_up_submission_;
  std::array<double, enum_names(plan::Queue{}).size()> queue_free_{};
};

// One rank's operations in the Chrome trace format, a track for each queue. Perfetto opens it.
class Trace {
 public:
  // Observes `timeline` for as long as it lives.
  Trace(Timeline& timeline, const plan::ModelLayout& model, int rank);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { timeline_.observe(nullptr); }

  void save(const std::filesystem::path& folder) const;

 private:
  Timeline& timeline_;
  int rank_;
  Json events_;
};

}  // namespace sluice::engine
