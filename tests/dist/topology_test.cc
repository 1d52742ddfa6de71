#include "dist/topology.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <limits>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/scratch.h"

namespace sluice {
namespace {

using ::testing::ElementsAre;

// Hardware threads 0 to 7 are on the first socket, and 8 to 15 on the second.
constexpr const char* kTwoSockets = "package:2 [numa] core:4 pu:2";

TEST(TopologyTest, CountsCoresAndNotTheirThreads) {
  const Topology machine(kTwoSockets);
  EXPECT_EQ(machine.count_cores(), 8);
  EXPECT_EQ(machine.count_cores(0b0011), 1);
  EXPECT_EQ(machine.count_cores(0b0110), 2);
}

TEST(HomeTest, IsTheGpusNodeWithinTheLaunchersMask) {
  const Topology machine(kTwoSockets);
  const Home unbound = machine.choose_home(0xFFFF, 0xFF00).value();
  EXPECT_EQ(unbound.cores, 0xFF00);
  EXPECT_THAT(unbound.nodes, ElementsAre(1));
  EXPECT_EQ(machine.choose_home(0x03C0, 0xFF00).value().cores, 0x0300);
}

TEST(HomeTest, HasOnlyTheNodesOfItsOwnCoresInADividedSocket) {
  const Topology machine("package:2 group:2 [numa] core:4 pu:1");
  EXPECT_THAT(machine.choose_home(0xFFFF, 0xFF00).value().nodes, ElementsAre(2, 3));
  EXPECT_THAT(machine.choose_home(0xF00F, 0xFF00).value().nodes, ElementsAre(3));
}

TEST(HomeTest, IsNotChosenWhereNothingIsGainedOrNoCoreWouldBeLeft) {
  EXPECT_FALSE(Topology("[numa] package:2 core:4 pu:2").choose_home(0xFFFF, 0x00FF));
  const Topology machine(kTwoSockets);
  EXPECT_FALSE(machine.choose_home(0xFFFF, 0xFFFF));
  EXPECT_FALSE(machine.choose_home(0xFFFF, 0));
  EXPECT_FALSE(machine.choose_home(0x00FF, 0xFF00));
}

// As on a DGX A100, whose GPUs are next to only four of its eight nodes.
TEST(HomeTest, RanksShareAllCoresEquallyAndStartAtTheirGpus) {
  const Topology machine("package:2 group:4 [numa] core:4 pu:2");
  const auto node = [](int number) { return CoreMask(0xFF) << (8 * narrow<size_t>(number)); };
  const std::vector homes{3, 3, 1, 1, 7, 7, 5, 5};
  std::vector<CoreMask> near(homes.size());
  std::ranges::transform(homes, near.begin(), node);
  CoreMask taken;
  for (int rank = 0; rank < 8; ++rank) {
    const Home home = machine.deal_cores(~CoreMask(), near, rank).value();
    EXPECT_THAT(home.nodes, ElementsAre(homes[rank]));
    EXPECT_EQ(home.cores.count(), 8);
    EXPECT_EQ(machine.count_cores(home.cores & near[rank]), 2);
    EXPECT_EQ(home.cores & CoreMask(0xFFFFFFFF), rank < 4 ? home.cores : 0);  // one package
    EXPECT_TRUE((home.cores & taken).none());
    taken |= home.cores;
  }
  EXPECT_EQ(machine.deal_cores(~CoreMask(), std::span(near).first(1), 0).value().cores, taken);
}

TEST(HomeTest, RanksOnACrowdedNodeGetCoresFromTheOther) {
  const Topology machine(kTwoSockets);
  const std::vector<CoreMask> near{0x00FF, 0x00FF, 0xFF00, 0x00FF};
  std::vector<CoreMask> dealt(near.size());
  for (int rank = 0; rank < 4; ++rank)
    dealt[rank] = machine.deal_cores(0xFFFF, near, rank).value().cores;
  EXPECT_THAT(dealt, ElementsAre(0x00C3, 0x300C, 0x0F00, 0xC030));
  EXPECT_FALSE(machine.deal_cores(0x000F, near, 0));
  EXPECT_FALSE(machine.deal_cores(0xFFFF, std::vector<CoreMask>(2, 0xFFFF), 0));
}

TEST(HomeTest, PassesToLaterThreadsAndOnlyPrefersItsMemory) {
  const CoreMask before = allowed_cores();
  size_t first = 0;
  while (!before[first]) ++first;
  const Home home{CoreMask().set(first), {0}};
  std::async(std::launch::async, [&] {
    Topology(Topology::View::kOwnCgroup).move_to(home);
    EXPECT_EQ(std::async(std::launch::async, allowed_cores).get(), home.cores);
    int policy = MPOL_DEFAULT;
    syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
    EXPECT_NE(policy, MPOL_BIND);
  }).get();
  EXPECT_EQ(allowed_cores(), before);
}

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

int threads_of_first(const std::vector<CoreMask>& masks, double quota = kNoQuota) {
  return share_of_cores(masks.front(), masks, quota);
}

TEST(ShareOfCoresTest, DividesOnlyTheCoresThatAreShared) {
  EXPECT_EQ(threads_of_first({0xFF}), 8);
  EXPECT_EQ(threads_of_first({0x0F, 0xF0}), 4);
  EXPECT_EQ(threads_of_first({0xFF, 0xFF}), 4);
  EXPECT_EQ(threads_of_first({0x3F, 0x3F, 0x3F}), 2);
  EXPECT_EQ(threads_of_first({0x00FF, 0x00FF, 0xFF00, 0xFF00}), 4);  // two ranks a socket
  EXPECT_EQ(threads_of_first({0xFF, 0x0F}), 6);
}

TEST(ShareOfCoresTest, StaysWithinTheQuotaAndAboveZero) {
  EXPECT_EQ(threads_of_first({0xFFFF, 0xFFFF}, 6.5), 3);
  EXPECT_EQ(threads_of_first({0xFFFF}, 0.5), 1);
  EXPECT_EQ(threads_of_first({0x3, 0x3, 0x3}), 1);
}

TEST(CpuQuotaTest, IsTheTightestAmongTheAncestorsInVersion2) {
  const ScratchFolder root;
  EXPECT_EQ(cpu_quota(root.path()), kNoQuota);
  root.write("proc/self/cgroup", "0::/job/step/task\n");
  root.write("sys/fs/cgroup/job/step/task/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), kNoQuota);
  root.write("sys/fs/cgroup/job/step/cpu.max", "800000 100000\n");
  root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
}

TEST(CpuQuotaTest, IsAtTheMountsRootInAVersion1Container) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), kNoQuota);
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(cpu_quota(root.path()), 3);
}

}  // namespace
}  // namespace sluice
