// What a rank is doing, how its watchdog tells the others, and what people are told of it.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/core/event.h"

namespace sluice {

// What one rank is doing, and whether it gets anywhere. Any thread may note() and track(), while
// one reviews.
class Activity {
 public:
  struct Report {
    int64_t progress = 0;  // grows with every note, and every tracked operation that ends
    int64_t step = 0;
    std::string what;  // the oldest unfinished operation, or else the last note
  };

  void note(int64_t step, std::string what);
  void track(std::string what, Event done);

  // Lets go of the operations that have ended.
  Report review();

 private:
  struct Operation {
    int64_t step;
    std::string what;
    Event done;
  };

  std::mutex mutex_;
  Report noted_{.what = "starting"};
  std::deque<Operation> submitted_;  // since the last review

  // The reviewer's alone, so that asking a GPU about events holds nobody up.
  std::vector<Operation> unfinished_;
  int64_t finished_ = 0;
};

// Sent as its bytes, so texts are cut to a fixed length.
struct Heartbeat {
  enum class Phase : uint8_t {
    kUnknown,  // nothing has come from this rank yet
    kWorking,
    kDone,  // its last heartbeat
  };

  struct Text {
    Text() = default;
    explicit Text(std::string_view text) { text.copy(characters.data(), characters.size() - 1); }

    std::array<char, 96> characters{};
  };

  Phase phase = Phase::kUnknown;
  bool failed = false;  // it is about to end the job, with a message of its own
  int64_t progress = 0;
  int64_t collectives = 0;  // see Communicator::joined()
  int64_t step = 0;
  Text what;
  Text host;
};

// "rank 2 on node7 (step 12: gather layer 3)"
std::string describe_rank(int rank, const Heartbeat& last);

// For a job in which none of the `ranks` has made progress. It names the rank that holds up the
// others, if one has come to fewer collectives than they have.
std::string describe_standstill(std::span<const Heartbeat> ranks, double seconds);

}  // namespace sluice
