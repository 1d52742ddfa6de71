// What holding out a share takes, whether of rows, pairs or prompts.
#pragma once

#include <cstdint>
#include <vector>

#include "src/data/selection.h"

namespace sluice {

// Tells which records repeat an earlier group's. Data with no copies takes no memory here.
class Copies {
 public:
  explicit Copies(const Selection& selection);

  // The record in the same place in the first group with the same ids.
  int64_t original(int64_t record) const {
    return originals_.empty() ? record : originals_[record];
  }

 private:
  std::vector<int64_t> originals_;
};

// Draws that share of the candidates, at least one and never all, from all over the data. The draw
// takes no seed, so that runs with different seeds evaluate on the same rows.
std::vector<bool> draw_held_out(const std::vector<bool>& is_candidate, double share);

template <class Data>
struct HeldOut {
  Data data;
  std::vector<Drop> copies;  // of what it holds, which are in neither part
};

}  // namespace sluice
