#include "src/data/held_out.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "sluice/core/error.h"
#include "src/data/permutation.h"

namespace sluice {

Copies::Copies(const Selection& selection) {
  const TokenFile& file = selection.file();
  std::vector<std::pair<uint64_t, int64_t>> groups;  // each one's digest and first record
  for_each_group(file, [&](Group group) {
    // Equal ids may differ in their labels, so that one copy is dropped and another is not.
    for (int64_t record = group.first; record < group.end; ++record) {
      if (!selection.includes(record)) continue;
      groups.emplace_back(group.digest(file), group.first);
      break;
    }
  });
  std::ranges::sort(groups);
  for (size_t i = 1; i < groups.size(); ++i) {
    if (groups[i].first != groups[i - 1].first) continue;
    if (originals_.empty()) {
      originals_.resize(file.records());
      std::iota(originals_.begin(), originals_.end(), 0);
    }
    const auto [first, end] = Group::around(file, groups[i].second);
    std::iota(originals_.begin() + first, originals_.begin() + end,
              originals_[groups[i - 1].second]);
  }
}

std::vector<bool> draw_held_out(const std::vector<bool>& is_candidate, double share) {
  const int64_t rows = std::ssize(is_candidate);
  const int64_t candidates = std::ranges::count(is_candidate, true);
  const int64_t count = std::max<int64_t>(std::llround(share * static_cast<double>(candidates)), 1);
  if (count >= candidates) {
    throw InputError("data.eval is ", share, ", which holds out ", count, " of ", candidates,
                     candidates < rows ? " different records" : " rows",
                     " and leaves none to train on. Give more data, or a shorter ",
                     "data.sequence_length");
  }
  const Permutation place_of(rows, RandomKey().with("held out"));
  std::vector<bool> has_candidate(rows);  // by place
  for (int64_t row = 0; row < rows; ++row) has_candidate[place_of(row)] = is_candidate[row];
  int64_t places = 0;
  for (int64_t drawn = 0; drawn < count; ++places) {
    if (has_candidate[places]) ++drawn;
  }
  std::vector<bool> is_drawn(rows);
  for (int64_t row = 0; row < rows; ++row) {
    is_drawn[row] = is_candidate[row] && place_of(row) < places;
  }
  return is_drawn;
}

}  // namespace sluice
