#include "src/plan/mesh.h"

#include <vector>

#include <gtest/gtest.h>

#include "tests/plan/cases.h"

namespace sluice::plan {
namespace {

TEST(MeshTest, RanksThatTradeTokensAreNeighbours) {
  const Mesh mesh{.shards = 6, .replicas = 2, .expert_parts = 2};
  EXPECT_EQ(mesh.other_experts_with(9), (std::vector{8, 9}));
  EXPECT_EQ(mesh.same_experts_with(9), (std::vector{7, 9, 11}));
  EXPECT_EQ(mesh.copy_with(9), (std::vector{6, 8, 10, 7, 9, 11}));
  EXPECT_EQ(mesh.replicas_with(9), (std::vector{3, 9}));
}

TEST(MeshTest, EachGroupNumbersItsMembersByWhatTheyHold) {
  for_all_seeds(200, [](Dice& dice) {
    const int parts = dice.between(1, 4);
    const Mesh mesh{parts * dice.between(1, 4), dice.between(1, 3), parts};
    const int rank = dice.between(0, mesh.ranks() - 1);
    const int shard = mesh.shard_of(rank);
    EXPECT_EQ(mesh.rank_of(mesh.replica_of(rank), shard), rank);
    EXPECT_EQ(mesh.part_of(rank), shard / mesh.shards_of_part());

    const auto expect_at = [&](auto group_with, int place) {
      const std::vector<int> members = (mesh.*group_with)(rank);
      EXPECT_EQ(members.at(place), rank);
      for (const int member : members) EXPECT_EQ((mesh.*group_with)(member), members);
    };
    expect_at(&Mesh::copy_with, shard);
    expect_at(&Mesh::replicas_with, mesh.replica_of(rank));
    expect_at(&Mesh::same_experts_with, shard % mesh.shards_of_part());
    expect_at(&Mesh::other_experts_with, mesh.part_of(rank));
  });
}

}  // namespace
}  // namespace sluice::plan
