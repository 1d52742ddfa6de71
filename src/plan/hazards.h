#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "src/plan/schedule.h"

namespace sluice::plan {

// Works out what each operation must wait for: the last write to whatever it touches, and every
// read since of whatever it writes. No wait is written by hand, so none can be forgotten. It
// remembers across schedules, which is how a step's forward comes to wait for the last step's
// update, unit by unit.
//
// A Mark stands for an operation's completion. Memory use does not grow as schedules repeat.
template <class Mark>
class Hazards {
 public:
  struct Wait {
    Mark mark;
    Space space;  // of the place that the conflict is about
  };

  std::vector<Wait> waits_of(const Operation& operation) {
    std::vector<Wait> waits;
    for_each_access(operation, [&](const Place& place, bool writes) {
      for (const Access& earlier : accesses_[{place.space, place.id}]) {
        const bool overlaps = earlier.begin < place.end() && place.offset < earlier.end;
        const bool conflicts = overlaps && (writes || earlier.writes);
        if ((conflicts || repeats(operation, place, earlier)) && !follows(operation, earlier)) {
          waits.push_back({earlier.mark, place.space});
        }
      }
    });
    return waits;
  }

  // Call it once the operation has been submitted with its waits.
  void note(const Operation& operation, const Mark& mark) {
    for_each_access(operation, [&](const Place& place, bool writes) {
      std::vector<Access>& accesses = accesses_[{place.space, place.id}];
      // Whoever would have waited for one of these now waits for this operation, which is later.
      std::erase_if(accesses, [&](const Access& earlier) {
        return writes ? covers(place, earlier) : repeats(operation, place, earlier);
      });
      for (Access& earlier : accesses) {
        if (writes) trim(earlier, place);
      }
      accesses.push_back({place.offset, place.end(), writes, operation.queue, mark});
    });
  }

  // Forgets everything. Every operation so far is done once the returned ones are.
  std::vector<Mark> take_all() {
    std::vector<Mark> marks;
    for (const auto& [allocation, accesses] : std::exchange(accesses_, {})) {
      for (const Access& access : accesses) marks.push_back(access.mark);
    }
    return marks;
  }

 private:
  struct Access {
    int64_t begin;
    int64_t end;
    bool writes;
    Queue queue;
    Mark mark;
  };

  static bool follows(const Operation& operation, const Access& earlier) {
    return operation.queue == earlier.queue && is_in_order(operation.queue);
  }

  static bool covers(const Place& place, const Access& earlier) {
    return place.offset <= earlier.begin && earlier.end <= place.end();
  }

  // Slots of changing sizes may never cover each other whole.
  static void trim(Access& earlier, const Place& place) {
    if (place.offset <= earlier.begin) {
      earlier.begin = std::max(earlier.begin, place.end());
    } else if (earlier.end <= place.end()) {
      earlier.end = std::min(earlier.end, place.offset);
    }
  }

  // A read waits for the one that it repeats, so that it can take its place. Nothing else would
  // ever clear the reads of frozen weights.
  static bool repeats(const Operation& operation, const Place& place, const Access& earlier) {
    return !earlier.writes && operation.queue == earlier.queue && covers(place, earlier);
  }

  template <class Visit>
  static void for_each_access(const Operation& operation, Visit visit) {
    for (const Place& place : operation.reads) visit(place, false);
    for (const Place& place : operation.writes) visit(place, true);
  }

  std::map<std::pair<Space, int>, std::vector<Access>> accesses_;
};

}  // namespace sluice::plan
