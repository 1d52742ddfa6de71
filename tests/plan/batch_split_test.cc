#include "src/plan/batch_split.h"

#include <algorithm>
#include <numeric>

#include <gmock/gmock.h>

#include "tests/plan/cases.h"

namespace sluice::plan {
namespace {

using ::testing::ElementsAre;

TEST(BatchSplitTest, FillsEachMicroBatchAndLetsALongerRowGoAlone) {
  const std::vector<int64_t> rows{4, 6, 1, 25, 3, 3, 3, 3};
  EXPECT_THAT((BatchSplit{.micro_tokens = 10}.cut(rows)), ElementsAre(2, 1, 1, 3, 1));
  EXPECT_THAT((BatchSplit{.micro_batch = 2, .micro_tokens = 10}.cut(rows)),
              ElementsAre(2, 1, 1, 2, 2));
}

TEST(BatchSplitTest, GivesEachRowToOneRankAndRanksTheSameWorkToWithinARow) {
  for_all_seeds(500, [](Dice& dice) {
    const int ranks = dice.between(1, 9);
    std::vector<double> work(dice.between(1, 80));
    for (double& each : work) each = dice.between(1, dice.one_in(30) ? 10000 : 100);
    const int64_t most_rows = dice.pick({std::ssize(work), ceil_div(std::ssize(work), ranks)});

    std::vector<int64_t> all;
    std::vector<double> loads;
    const std::vector<std::vector<int64_t>> shares = share_rows(work, ranks, most_rows);
    for (const std::vector<int64_t>& share : shares) {
      EXPECT_LE(share.size(), most_rows);
      all.insert(all.end(), share.begin(), share.end());
      loads.push_back(0);
      for (const int64_t row : share) loads.back() += work[row];
    }
    std::vector<int64_t> expected(work.size());
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_THAT(all, ::testing::UnorderedElementsAreArray(expected));

    // With no limit on rows, moving any one of them to the idlest rank would gain nothing.
    for (int rank = 0; most_rows == std::ssize(work) && rank < ranks; ++rank) {
      for (const int64_t row : shares[rank])
        EXPECT_LE(loads[rank] - work[row], std::ranges::min(loads));
    }
  });
}

TEST(BatchSplitTest, DealsEqualRowsInConsecutiveRuns) {
  EXPECT_THAT(share_rows(std::vector(5, 1.0), 3, 2),
              ElementsAre(ElementsAre(0, 1), ElementsAre(2, 3), ElementsAre(4)));
}

}  // namespace
}  // namespace sluice::plan
