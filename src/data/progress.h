#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace sluice {

// Logs how much of the data is prepared: soon at first, and less often as the work goes on.
class ProgressLine {
 public:
  explicit ProgressLine(int64_t total_bytes) : total_bytes_(total_bytes) {}

  void report(int64_t done_bytes);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t total_bytes_;
  // The rate counts from the first report, which may include what an earlier job did.
  std::optional<int64_t> first_bytes_;
  Clock::time_point first_time_;
  double next_seconds_ = 0;
};

}  // namespace sluice
