#include "src/cli/job_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

namespace sluice::cli {
namespace {

Json rank_on(const char* host, const char* nccl, double pcie) {
  return {{"host", host}, {"traits", {{"NCCL", nccl}}}, {"rates", {{"PCIe", pcie}}}};
}

TEST(OddRanksTest, NamesNoRankForTheUsualJitter) {
  const Json ranks{rank_on("a", "2.28", 48), rank_on("a", "2.28", 41), rank_on("b", "2.28", 50)};
  EXPECT_THAT(odd_ranks(ranks), testing::IsEmpty());
}

TEST(OddRanksTest, NamesTheOddAndTheSlowEvenIfTheFirstIsOne) {
  const Json ranks{rank_on("a", "2.27", 48), rank_on("a", "2.28", 48), rank_on("b", "2.28", 12),
                   rank_on("b", "2.28", 49)};
  EXPECT_THAT(odd_ranks(ranks),
              testing::ElementsAre(R"(rank 0 on a is odd: its NCCL is "2.27", not "2.28")",
                                   "rank 2 on b is slow: its PCIe is 25% of the median"));
}

}  // namespace
}  // namespace sluice::cli
