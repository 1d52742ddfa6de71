#include "dist/launch.h"

#include <limits>

#include <gmock/gmock.h>

#include "dist/mpi_session.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

// As in a batch script for four tasks, whatever has really launched this test.
class LaunchTest : public testing::Test {
  ScopedVariable job_{"SLURM_NTASKS", "4"};
  ScopedVariable step_{"SLURM_STEP_NUM_TASKS", std::nullopt};
  ScopedVariable terminal_{"SLURM_PTY_PORT", std::nullopt};
  ScopedVariable open_mpi_{"OMPI_COMM_WORLD_RANK", std::nullopt};
  ScopedVariable mpich_{"MPI_LOCALNRANKS", std::nullopt};
};

TEST_F(LaunchTest, KnowsEachLauncherByItsOwnVariable) {
  const ScopedVariable no_pmi("PMI_RANK", std::nullopt);
  const ScopedVariable no_pmix("PMIX_RANK", std::nullopt);
  EXPECT_FALSE(MpiSession::launched());
  for (const char* mark : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    const ScopedVariable marked(mark, "0");
    EXPECT_TRUE(MpiSession::launched()) << mark;
  }
}

TEST_F(LaunchTest, NamesTheFlagWhenSrunsTasksStartAlone) {
  const ScopedVariable step("SLURM_STEP_NUM_TASKS", "4");
  EXPECT_NO_THROW(check_srun_tasks(4, "Open MPI v4.1.6"));
  EXPECT_THAT([] { check_srun_tasks(1, "Open MPI v4.1.6"); },
              throws<InputError>("4 tasks", "world of 1", "--mpi=pmix"));
  EXPECT_THAT([] { check_srun_tasks(1, "MPICH Version: 4.0"); }, throws<InputError>("--mpi=pmi2"));
}

TEST_F(LaunchTest, LetsABatchScriptRunOneRank) { EXPECT_NO_THROW(check_srun_tasks(1, "MPICH")); }

TEST_F(LaunchTest, LetsMpirunAndShellsInheritAStep) {
  const ScopedVariable step("SLURM_STEP_NUM_TASKS", "2");
  for (const char* mark : {"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "SLURM_PTY_PORT"}) {
    const ScopedVariable marked(mark, "1");
    EXPECT_NO_THROW(check_srun_tasks(3, "MPICH")) << mark;
  }
}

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
