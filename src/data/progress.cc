#include "src/data/progress.h"

#include <algorithm>

#include "sluice/core/log.h"

namespace sluice {

void ProgressLine::report(int64_t done_bytes) {
  constexpr double kShortestGap = 2;  // seconds
  constexpr double kLongestGap = 60;
  if (!first_bytes_) {
    first_bytes_ = done_bytes;
    first_time_ = Clock::now();
    next_seconds_ = kShortestGap;
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - first_time_).count();
  if (seconds < next_seconds_ || done_bytes <= *first_bytes_) return;
  next_seconds_ = seconds + std::clamp(seconds / 4, kShortestGap, kLongestGap);

  const double rate = static_cast<double>(done_bytes - *first_bytes_) / seconds;
  log::info("  ", done_bytes * 100 / total_bytes_, "% of ", format_bytes(total_bytes_), " at ",
            format_bytes(static_cast<int64_t>(rate)), "/s, ",
            format_duration(static_cast<double>(total_bytes_ - done_bytes) / rate), " left");
}

}  // namespace sluice
