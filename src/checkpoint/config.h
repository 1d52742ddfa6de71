#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sluice {
class Fields;
}  // namespace sluice

namespace sluice::checkpoint {

struct CheckpointConfig {
  // Whichever comes first; 0 for never.
  struct Interval {
    int64_t steps = 0;
    double seconds = 0;
  };
  struct Resume {
    bool allowed = true;
    std::optional<std::string> from;  // a checkpoint, or an output for its newest
  };

  std::optional<Interval> every = Interval{.steps = 500, .seconds = 30 * 60};
  int64_t keep = 2;
  std::optional<int64_t> keep_every;
  bool at_end = true;
  Resume resume;
  std::vector<std::string> allow_changes;

  void declare(Fields& fields);
};

}  // namespace sluice::checkpoint
