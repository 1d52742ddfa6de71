#include "sluice/core/log.h"

#include <array>
#include <cctype>
#include <memory>
#include <mutex>
#include <utility>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include "core/progress.h"

namespace sluice::log {
namespace {

// Not in spdlog's registry, which belongs to the program that embeds Sluice.
struct Loggers {
  Loggers() {
    progress.set_pattern("%v");
    problems.set_pattern("%^%l:%$ %v");
  }

  spdlog::logger progress{"progress", std::make_shared<spdlog::sinks::stdout_color_sink_mt>()};
  spdlog::logger problems{"problems", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()};
  std::mutex filter_mutex;
  std::function<bool(std::string_view)> filter;
};

Loggers& loggers() {
  static Loggers instance;
  return instance;
}

spdlog::level::level_enum to_spdlog(Level level) {
  constexpr std::array kLevels{spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

// Messages quote paths and data, whose control characters must not steer the terminal.
std::string printable(std::string_view message) {
  std::string text;
  for (const unsigned char byte : message) {
    if (std::iscntrl(byte) != 0 && byte != '\n' && byte != '\t') {
      text += str("\\x", std::hex, byte / 16, byte % 16);
    } else {
      text += static_cast<char>(byte);
    }
  }
  return text;
}

}  // namespace

void set_level(Level level) {
  loggers().progress.set_level(to_spdlog(level));
  loggers().problems.set_level(to_spdlog(level));
  enable_live_line(level == Level::kInfo);
}

void filter_warnings(std::function<bool(std::string_view)> filter) {
  const std::lock_guard lock(loggers().filter_mutex);
  loggers().filter = std::move(filter);
}

void write(Level level, std::string_view message) {
  if (level == Level::kWarning) {
    const std::lock_guard lock(loggers().filter_mutex);
    if (loggers().filter && !loggers().filter(message)) return;
  }
  spdlog::logger& logger = level == Level::kInfo ? loggers().progress : loggers().problems;
  const std::string text = printable(message);
  above_live_line(
      [&] { logger.log(to_spdlog(level), spdlog::string_view_t(text.data(), text.size())); });
}

}  // namespace sluice::log
