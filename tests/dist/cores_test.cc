#include <limits>
#include <vector>

#include <gtest/gtest.h>

#include "dist/topology.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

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
