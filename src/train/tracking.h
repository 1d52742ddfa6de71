// Experiment trackers. Each has a Python process of its own that follows metrics.jsonl, so training
// never waits for a tracker, and neither does another tracker. python/sluice/_tracking is that
// side.
#pragma once

#include <cstdint>
#include <filesystem>
#include <thread>
#include <vector>

namespace sluice::config {
struct TrackSettings;
}

namespace sluice::train {

// An InputError if the client of one of them is not installed.
void require_trackers(const config::TrackSettings& settings);

// Only the first rank has one. A tracker's trouble is a warning, and never an exception.
class Tracking {
 public:
  // `output` must have this job's config.json, and a metrics.jsonl that is cut to `steps_done`.
  // After step 0, the trackers' runs are those of the job before.
  Tracking(const config::TrackSettings& settings, const std::filesystem::path& output,
           int64_t steps_done);
  Tracking(const Tracking&) = delete;
  Tracking& operator=(const Tracking&) = delete;
  // Gives the trackers up to 20 seconds for the rest, and for the status in summary.json.
  ~Tracking();

 private:
  std::vector<std::jthread> relays_;
};

}  // namespace sluice::train
