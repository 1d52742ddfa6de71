#include <limits>

#include <gmock/gmock.h>

#include "dist/launch.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;

std::optional<std::string> advice(Launcher launcher, const CoreMask& allowed, int ranks,
                                  double quota = std::numeric_limits<double>::infinity()) {
  return binding_advice(launcher, Topology("package:2 core:4 pu:2"), allowed, ranks, quota);
}

TEST(BindingAdviceTest, GivesTheLaunchersOwnFlagForOneCore) {
  EXPECT_THAT(advice(Launcher::kOpenMpi, 0b01, 2),
              Optional(HasSubstr("--bind-to none, or --map-by slot:PE=4")));
  EXPECT_THAT(advice(Launcher::kSlurm, 0b11, 4), Optional(HasSubstr("--cpus-per-task=2")));
  EXPECT_THAT(advice(Launcher::kOther, 0b11, 1), Optional(HasSubstr("-bind-to none")));
}

TEST(BindingAdviceTest, IsSilentWithTwoCoresOrNoMoreToGive) {
  EXPECT_FALSE(advice(Launcher::kOpenMpi, 0b101, 2));
  EXPECT_FALSE(advice(Launcher::kOpenMpi, 0b11, 5));
  EXPECT_FALSE(advice(Launcher::kOpenMpi, 0b11, 2, /*quota=*/3));
}

TEST(LauncherTest, IsMpirunEvenInsideASlurmJob) {
  const ScopedVariable no_mpirun("OMPI_COMM_WORLD_RANK", std::nullopt);
  const ScopedVariable no_step("SLURM_STEP_ID", std::nullopt);
  EXPECT_EQ(find_launcher(), Launcher::kOther);
  const ScopedVariable step("SLURM_STEP_ID", "0");
  EXPECT_EQ(find_launcher(), Launcher::kSlurm);
  const ScopedVariable mpirun("OMPI_COMM_WORLD_RANK", "0");
  EXPECT_EQ(find_launcher(), Launcher::kOpenMpi);
}

}  // namespace
}  // namespace sluice
