#include "core/progress.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <utility>
#include <vector>

#include "sluice/core/log.h"

namespace sluice::log {
namespace {

// The descriptor of the terminal that shows standard output, or -1.
int find_terminal() {
  // NOLINTBEGIN(concurrency-mt-unsafe): Sluice does not change these variables
  const char* kind = std::getenv("TERM");
  const bool is_under_mpirun = std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
  // NOLINTEND(concurrency-mt-unsafe)
  if (isatty(STDOUT_FILENO) == 0 || (kind != nullptr && std::string_view(kind) == "dumb"))
    return -1;
  if (!is_under_mpirun) return STDOUT_FILENO;
  // Open MPI gives a rank a pseudo-terminal even where mpirun writes to a file, so its own output
  // decides.
  const std::string launchers = str("/proc/", getppid(), "/fd/1");
  if (std::error_code unseen; !std::filesystem::is_character_file(launchers, unseen)) return -1;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-vararg)
  const int descriptor = open(launchers.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC);
  return isatty(descriptor) != 0 ? descriptor : -1;
}

struct LiveLine {
  void erase() {
    if (std::exchange(is_drawn, false)) print("\r\033[K");
  }

  // A line that wrapped could not be erased, so it is cut to the terminal's width.
  void draw() {
    if (parts.empty()) return erase();
    std::string line;
    for (const auto& [owner, text] : parts) line += line.empty() ? text : "  |  " + text;
    winsize size{};
    ioctl(terminal, TIOCGWINSZ, &size);  // NOLINT(cppcoreguidelines-pro-type-vararg)
    print(str("\r", line.substr(0, (size.ws_col > 0 ? size.ws_col : 80) - 1), "\033[K"));
    is_drawn = true;
  }

  static void print(const std::string& text) {
    static_cast<void>(std::fputs(text.c_str(), stdout));  // progress is not worth a failure
    static_cast<void>(std::fflush(stdout));
  }

  std::mutex mutex;
  int terminal = find_terminal();
  bool is_enabled = true;
  bool is_drawn = false;
  std::vector<std::pair<const LiveText*, std::string>> parts;
};

LiveLine& live_line() {
  static LiveLine instance;
  return instance;
}

}  // namespace

bool LiveText::show(const std::string& text) const {
  LiveLine& line = live_line();
  const std::lock_guard lock(line.mutex);
  if (line.terminal < 0 || !line.is_enabled) return false;
  auto own = std::ranges::find_if(line.parts, [this](const auto& it) { return it.first == this; });
  if (own == line.parts.end()) own = line.parts.emplace(line.parts.begin(), this, "");
  own->second = text;
  line.draw();
  return true;
}

void LiveText::clear() const {
  LiveLine& line = live_line();
  const std::lock_guard lock(line.mutex);
  if (std::erase_if(line.parts, [this](const auto& it) { return it.first == this; }) > 0)
    line.draw();
}

void above_live_line(const std::function<void()>& print) {
  LiveLine& line = live_line();
  const std::lock_guard lock(line.mutex);
  line.erase();
  print();
  line.draw();
}

void enable_live_line(bool enabled) {
  const std::lock_guard lock(live_line().mutex);
  live_line().is_enabled = enabled;
}

void Progress::reach(int64_t done_bytes, std::optional<int64_t> total_bytes) {
  const std::lock_guard lock(mutex_);
  done_bytes_ = done_bytes;
  total_bytes_ = total_bytes.value_or(total_bytes_);
  report();
}

void Progress::advance(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  done_bytes_ += bytes;
  report();
}

void Progress::report() {
  constexpr double kLiveGap = 0.1;  // seconds
  constexpr double kShortestGap = 2;
  constexpr double kLongestGap = 60;
  if (!first_bytes_) {
    first_bytes_ = done_bytes_;
    first_time_ = Clock::now();
    next_seconds_ = live_.show(what_) ? kLiveGap : kShortestGap;
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - first_time_).count();
  if (seconds < next_seconds_ || done_bytes_ <= *first_bytes_) return;

  const int64_t total = std::max(total_bytes_, done_bytes_);
  const double rate = static_cast<double>(done_bytes_ - *first_bytes_) / seconds;
  const std::string text =
      str(what_, ": ", done_bytes_ * 100 / total, "% of ", format_bytes(total), " at ",
          format_bytes(static_cast<int64_t>(rate)), "/s, ",
          format_duration(static_cast<double>(total - done_bytes_) / rate), " left");
  const bool is_live = live_.show(text);
  if (!is_live) info(text);
  next_seconds_ =
      seconds + (is_live ? kLiveGap : std::clamp(seconds / 4, kShortestGap, kLongestGap));
}

}  // namespace sluice::log
