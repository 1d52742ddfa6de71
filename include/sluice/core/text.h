// Building messages. Headers avoid fmt because LibTorch and spdlog need different versions of it.
#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace sluice {

// Concatenates anything that can be streamed.
template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  ((out << parts), ...);
  return out.str();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) text += str(std::exchange(before, separator), item);
  return text;
}

// An enum gets names from a function `enum_names(Enum)` beside it, which lists them in order.
template <class Enum>
std::string_view name_of(Enum value) {
  return enum_names(value).at(static_cast<size_t>(value));
}

std::string format_fixed(double value, int decimals);
std::string format_count(int64_t count);      // 1,234,567
std::string format_bytes(int64_t bytes);      // 1.50 GiB
std::string format_duration(double seconds);  // 42s, 3m07s, 2h05m

// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest(std::string_view word,
                                   const std::vector<std::string>& candidates);

}  // namespace sluice
