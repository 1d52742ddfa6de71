// Messages for people. Progress goes to standard output, warnings and errors to standard error.
// Thread safe.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "sluice/core/text.h"

namespace sluice::log {

enum class Level : uint8_t { kInfo, kWarning, kError };

// Drops messages below `level`.
void set_level(Level level);
// `filter` sees each warning first, on the thread that gives it, and returns whether to print it.
// It may be null, and must not log.
void filter_warnings(std::function<bool(std::string_view)> filter);

void write(Level level, std::string_view message);

template <class... Parts>
void info(const Parts&... parts) {
  write(Level::kInfo, sluice::str(parts...));
}

template <class... Parts>
void warning(const Parts&... parts) {
  write(Level::kWarning, sluice::str(parts...));
}

template <class... Parts>
void error(const Parts&... parts) {
  write(Level::kError, sluice::str(parts...));
}

}  // namespace sluice::log
