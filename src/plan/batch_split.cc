#include "src/plan/batch_split.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include "sluice/core/error.h"

namespace sluice::plan {

StepSizes StepSizes::of_full_rows(const ModelLayout& model, int64_t global_batch, int ranks) {
  const int64_t rows = ceil_div(global_batch, ranks / model.sequence_parallel);
  const StepSize step{rows, rows * model.row_length(), model.row_length()};
  return {.usual = step,
          .bounds = {step},
          .most_rows = rows,
          .segment_length = static_cast<double>(model.sequence_length)};
}

bool SweepSize::covers(std::span<const int64_t> each) const {
  return std::ssize(each) <= micro_batches && std::reduce(each.begin(), each.end()) <= tokens &&
         std::ranges::all_of(each, [this](int64_t count) { return count <= micro_tokens; });
}

std::vector<int64_t> BatchSplit::cut(std::span<const int64_t> row_tokens) const {
  std::vector<int64_t> rows;
  int64_t filled = 0;
  for (const int64_t tokens : row_tokens) {
    if (rows.empty() || rows.back() == micro_batch || filled + tokens > micro_tokens) {
      rows.push_back(0);
      filled = 0;
    }
    ++rows.back();
    filled += tokens;
  }
  return rows;
}

int64_t BatchSplit::rows_of(int64_t length) const {
  return std::clamp<int64_t>(micro_tokens / length, 1, micro_batch.value_or(micro_tokens));
}

int64_t BatchSplit::micro_batches_in(const StepSize& step) const {
  const int64_t by_rows = ceil_div(step.rows, rows_of(step.longest));
  if (micro_batch) return by_rows;
  // A micro-batch ends only where the next row has no room. So it is full but for less than a row,
  // and it has more than the budget together with the next.
  const int64_t fullness = std::max<int64_t>(1, micro_tokens - step.longest + 1);
  const int64_t by_fullness =
      1 + ceil_div(std::max<int64_t>(0, step.tokens - micro_tokens), fullness);
  const int64_t by_pairs = (2 * (step.tokens / (micro_tokens + 1))) + 1;
  return std::min({by_rows, by_fullness, by_pairs});
}

SweepSize BatchSplit::sweep_in(const StepSize& step, const ModelLayout& model) const {
  const int64_t count = std::min<int64_t>(sweep, micro_batches_in(step));
  const int64_t largest =
      micro_batch && step.largest > 0
          ? step.largest
          : std::clamp(micro_tokens, step.longest, std::max(step.longest, step.tokens));
  // A group evens out each micro-batch among its members.
  const int members = model.sequence_parallel;
  const int64_t held = ceil_div(largest, members);
  return {narrow<int>(count), held,
          std::min(count * held, (step.tokens + (count * (members - 1))) / members)};
}

std::vector<std::vector<int64_t>> share_rows(std::span<const double> work, int ranks,
                                             int64_t most_rows) {
  const int64_t count = std::ssize(work);
  check(count <= ranks * most_rows, count, " rows are more than the plan has room for");
  std::vector<std::vector<int64_t>> shares(ranks);
  if (ranks == 1 || std::ranges::adjacent_find(work, std::not_equal_to<>()) == work.end()) {
    for (int64_t row = 0; row < count; ++row) shares[row * ranks / count].push_back(row);
    return shares;
  }

  // The heaviest row that is left goes to the rank that has the least so far.
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t row) { return work[row]; });
  using RankLoad = std::pair<double, int>;
  std::priority_queue<RankLoad, std::vector<RankLoad>, std::greater<>> open;
  for (int rank = 0; rank < ranks; ++rank) open.emplace(0, rank);
  for (const int64_t row : order) {
    const auto [load, rank] = open.top();
    open.pop();
    shares[rank].push_back(row);
    if (std::ssize(shares[rank]) < most_rows) open.emplace(load + work[row], rank);
  }
  for (std::vector<int64_t>& share : shares) std::ranges::sort(share);
  return shares;
}

}  // namespace sluice::plan
