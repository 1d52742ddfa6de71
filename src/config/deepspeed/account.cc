#include "src/config/deepspeed/account.h"

#include <algorithm>
#include <iomanip>

#include "sluice/core/text.h"

namespace sluice::config::deepspeed {
namespace {

// A longer one sticks out instead of pushing every verdict to the right.
constexpr size_t kMaxColumn = 56;

std::string assignment_of(const Account::Line& line) {
  return line.key + (line.value.empty() ? " (absent)" : " = " + line.value);
}

}  // namespace

std::string Account::table() const {
  size_t width = 0;
  for (const Line& line : lines) width = std::max(width, assignment_of(line).size());
  std::string text = str("Settings from ", file, ":");
  for (const Line& line : lines) {
    text += str("\n  ", std::left, std::setw(static_cast<int>(std::min(width, kMaxColumn))),
                assignment_of(line), "  ", name_of(line.verdict), ": ", line.reason);
  }
  return text;
}

std::vector<std::string> Account::warnings() const {
  std::vector<std::string> found;
  for (const Line& line : lines) {
    if (line.verdict != Verdict::kUnknown && line.verdict != Verdict::kNotFollowed) continue;
    found.push_back(str(line.key, " in ", file, " is ", name_of(line.verdict), ": ", line.reason));
  }
  return found;
}

}  // namespace sluice::config::deepspeed
