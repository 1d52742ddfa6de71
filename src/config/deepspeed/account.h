// What became of each key of a DeepSpeed file.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace sluice::config::deepspeed {

enum class Verdict : uint8_t {
  kUsed,
  kUnset,        // it is "auto" or null
  kOverridden,   // the config or the command line has the last word
  kNotNeeded,    // nothing is lost without it
  kNotFollowed,  // Sluice does otherwise, and can still train what the file means
  kUnknown,
};
constexpr auto enum_names(Verdict /*tag*/) {
  return std::array{"used", "unset", "overridden", "not needed", "not followed", "unknown"};
}

struct Account {
  struct Line {
    std::string key;    // dotted, as the file spells it
    std::string value;  // empty if the file leaves the key to DeepSpeed's default
    Verdict verdict = Verdict::kUnknown;
    std::string reason;
  };

  // A heading and a row for each line.
  std::string table() const;
  // One for each key that is unknown or not followed.
  std::vector<std::string> warnings() const;

  std::string file;
  std::vector<Line> lines;
  std::set<std::string> settings;  // Sluice's keys that have their value from the file
};

}  // namespace sluice::config::deepspeed
