#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace sluice {

// A completion to be rewarded. The texts are UTF-8, without special tokens.
struct Attempt {
  std::string prompt;  // as the chat template rendered it
  std::string completion;
  std::string answer;  // the record's; empty if it has none
  bool truncated = false;
};

// Gives a finite number for each attempt. Each rank calls it with its own, if it has any.
using RewardFunction = std::function<std::vector<double>(std::span<const Attempt>)>;

}  // namespace sluice
