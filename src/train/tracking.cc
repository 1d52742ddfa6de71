#include "src/train/tracking.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <stop_token>
#include <string>

#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/core/log.h"
#include "src/config/config.h"
#include "src/data/python.h"

namespace sluice::train {
namespace {

constexpr std::chrono::seconds kTrackerGrace{20};
constexpr std::chrono::milliseconds kTrackerPoll{200};

std::vector<std::string> whole_environment() {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    variables.emplace_back(*variable);
  }
  return variables;
}

// Asks a follower for its news and logs it, until it is done or its time is up.
void relay_tracker_news(data::PythonCommand& follower, const std::stop_token& job_ended) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline = Clock::time_point::max();
  for (bool done = false; !done;) {
    follower.send(job_ended.stop_requested() ? "finish" : "follow");
    for (bool replied = false; !replied; replied = follower.has_reply(kTrackerPoll)) {
      if (job_ended.stop_requested()) deadline = std::min(deadline, Clock::now() + kTrackerGrace);
      if (Clock::now() < deadline) continue;
      throw Error("it had not caught up ", kTrackerGrace.count(), " seconds after the job's end");
    }
    const Json news = Json::parse(follower.receive());
    if (news.contains("info")) log::info(news["info"].get<std::string>());
    if (news.contains("warning")) log::warning(news["warning"].get<std::string>());
    done = news.contains("done");
  }
}

void run_tracker(const std::stop_token& job_ended, const std::vector<std::string>& arguments,
                 const std::vector<std::string>& environment) {
  try {
    // Given an environment it has a process group of its own, which keeps Ctrl-C from it.
    data::PythonCommand follower("track", arguments, environment);
    relay_tracker_news(follower, job_ended);
  } catch (const std::exception& problem) {
    log::warning("the tracker ", arguments.front(), " lacks part of this run, which the next job ",
                 "in this output will send: ", problem.what());
  }
}

}  // namespace

void require_trackers(const config::TrackSettings& settings) {
  if (settings.to.empty()) return;
  std::vector<std::string> names;
  names.reserve(settings.to.size());
  for (const config::Tracker tracker : settings.to) names.emplace_back(name_of(tracker));
  data::PythonCommand("require-trackers", names).receive();
}

Tracking::Tracking(const config::TrackSettings& settings, const std::filesystem::path& output,
                   int64_t steps_done) {
  const std::filesystem::path folder = std::filesystem::canonical(output);
  for (const config::Tracker tracker : settings.to) {
    const std::vector<std::string> arguments{str(name_of(tracker)), folder, settings.project,
                                             settings.name.value_or(folder.filename()),
                                             str(steps_done)};
    relays_.emplace_back(run_tracker, arguments, whole_environment());
  }
}

// All are told before any is joined, so that they spend the same 20 seconds.
Tracking::~Tracking() {
  for (std::jthread& relay : relays_) relay.request_stop();
}

}  // namespace sluice::train
