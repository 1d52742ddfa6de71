// Work that takes a while, as people see it. A terminal has one live line at its bottom, which all
// such work shares. A log gets plain lines instead. Thread safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

namespace sluice::log {

// A part of the live line, for as long as this object lives. Newer parts stand first.
class LiveText {
 public:
  LiveText() = default;
  LiveText(const LiveText&) = delete;
  LiveText& operator=(const LiveText&) = delete;
  ~LiveText() { clear(); }

  // False if there is no live line: standard output is no terminal, or progress is not logged.
  bool show(const std::string& text) const;
  void clear() const;
};

// Counts bytes of a known total. A log hears of it soon at first, and less often as it goes on, so
// quick work leaves no line.
class Progress {
 public:
  Progress(std::string what, int64_t total_bytes)
      : what_(std::move(what)), total_bytes_(total_bytes) {}

  void reach(int64_t done_bytes, std::optional<int64_t> total_bytes = std::nullopt);
  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;
  void report();

  std::mutex mutex_;
  LiveText live_;
  std::string what_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  // The rate counts from the first report, which may include what an earlier job did.
  std::optional<int64_t> first_bytes_;
  Clock::time_point first_time_;
  double next_seconds_ = 0;
};

// For log.cc. Takes the live line away while `print` writes a lasting one.
void above_live_line(const std::function<void()>& print);
void enable_live_line(bool enabled);

}  // namespace sluice::log
