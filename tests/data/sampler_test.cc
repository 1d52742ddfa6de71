#include "src/data/sampler.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <span>

#include <gmock/gmock.h>

namespace sluice::data {
namespace {

using ::testing::ElementsAre;

std::vector<int64_t> epoch_of(const Sampler& sampler, int64_t epoch) {
  std::vector<int64_t> rows;
  for (int64_t step = 0; step < sampler.steps_per_epoch(); ++step) {
    const auto batch = sampler.batch((epoch * sampler.steps_per_epoch()) + step);
    rows.insert(rows.end(), batch.begin(), batch.end());
  }
  return rows;
}

TEST(SamplerTest, KeepsFileOrderAndTheShortLastBatch) {
  const Sampler sampler(5, 2, std::nullopt);
  EXPECT_EQ(sampler.steps_per_epoch(), 3);
  EXPECT_THAT(sampler.batch(1), ElementsAre(2, 3));
  EXPECT_THAT(sampler.batch(2), ElementsAre(4));
  EXPECT_THAT(sampler.batch(3), ElementsAre(0, 1));
}

TEST(SamplerTest, EveryEpochTakesEveryRowOnceWhateverTheBatch) {
  for (int64_t rows = 1; rows < 1100; rows += 1 + (rows / 16)) {
    const RandomKey key(rows);
    std::vector<int64_t> order = epoch_of(Sampler(rows, 7, key), 3);
    ASSERT_EQ(order, epoch_of(Sampler(rows, 32, key), 3));
    std::vector<int64_t> all(rows);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sort(order);
    ASSERT_EQ(order, all);
  }
}

TEST(SamplerTest, TheKeyChangesTheOrder) {
  EXPECT_NE(epoch_of(Sampler(50, 8, RandomKey(1)), 0), epoch_of(Sampler(50, 8, RandomKey(2)), 0));
}

TEST(SamplerTest, OverEpochsAllOrdersAreEquallyLikely) {
  const Sampler sampler(4, 4, RandomKey(0));
  std::map<std::vector<int64_t>, int> seen;
  for (int epoch = 0; epoch < 24 * 1000; ++epoch) ++seen[sampler.batch(epoch)];
  ASSERT_EQ(seen.size(), 24);
  for (const auto& [order, count] : seen) EXPECT_NEAR(count, 1000, 155);  // 5 standard deviations
}

TEST(SamplerTest, SourcesKeepToTheirSharesAndRepeatNoRowEarly) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    const RandomKey key(seed);
    std::vector<Sampler::Source> sources(2 + (key.bits(0) % 4));
    std::vector<int64_t> ends;
    double total = 0;
    for (Sampler::Source& source : sources) {
      const RandomKey own = key.with(ends.size());
      source = {static_cast<int64_t>(1 + (own.bits(0) % 40)),
                0.1 * static_cast<double>(1 + (own.bits(1) % 30))};
      ends.push_back(source.rows + (ends.empty() ? 0 : ends.back()));
      total += source.weight;
    }
    std::vector<std::vector<int64_t>> taken(sources.size());
    double turns = 0;
    for (int epoch = 0; epoch < 4; ++epoch) {
      const std::vector<int64_t> order = epoch_of(Sampler(sources, 7, key), epoch);
      ASSERT_EQ(order, epoch_of(Sampler(sources, 32, key), epoch));
      for (const int64_t row : order) {
        const size_t i = std::ranges::upper_bound(ends, row) - ends.begin();
        const auto pass = std::span(taken[i]).last(taken[i].size() % sources[i].rows);
        ASSERT_EQ(std::ranges::count(pass, row), 0);
        taken[i].push_back(row);
        ASSERT_NEAR(static_cast<double>(taken[i].size()), ++turns * sources[i].weight / total, 2);
      }
    }
  }
}

TEST(SamplerTest, SpreadsABatchOverATrillionRows) {
  constexpr int64_t kRows = 1'000'000'000'000;
  std::set<int64_t> tenths;
  for (const int64_t row : Sampler(kRows, 200, RandomKey(0)).batch(12345)) {
    tenths.insert(row / (kRows / 10));
  }
  EXPECT_THAT(tenths, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
}

}  // namespace
}  // namespace sluice::data
