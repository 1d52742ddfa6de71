#include "core/duration.h"

#include <array>
#include <charconv>
#include <cmath>
#include <string_view>

namespace sluice::codec {
namespace {

constexpr std::string_view kUnits = "dhms";
constexpr std::array kUnitSeconds{86400.0, 3600.0, 60.0, 1.0};

std::optional<double> read_duration(const Json& json) {
  if (!json.is_string()) return std::nullopt;
  std::string text = json.get<std::string>();
  std::erase(text, ' ');
  double seconds = 0;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at != end; ++at) {
    double count = 0;
    const auto [after, problem] = std::from_chars(at, end, count, std::chars_format::fixed);
    if (problem != std::errc{} || count < 0 || after == end) return std::nullopt;
    const size_t unit = kUnits.find(*(at = after));
    if (unit == std::string_view::npos) return std::nullopt;
    seconds += count * kUnitSeconds.at(unit);
  }
  constexpr double kLongest = 1e9;
  return seconds > 0 && seconds <= kLongest ? std::optional(seconds) : std::nullopt;
}

// In the largest unit that divides it.
Json write_duration(double seconds) {
  size_t unit = 0;
  while (unit + 1 < kUnits.size() && std::fmod(seconds, kUnitSeconds.at(unit)) != 0) ++unit;
  std::array<char, 400> digits{};  // any double fits
  char* end = std::to_chars(digits.begin(), digits.end(), seconds / kUnitSeconds.at(unit),
                            std::chars_format::fixed)
                  .ptr;
  return std::string(digits.begin(), end) + kUnits[unit];
}

}  // namespace

Codec<double> duration() { return {"a time such as \"3h50m\"", read_duration, write_duration}; }

}  // namespace sluice::codec
