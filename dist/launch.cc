#include "dist/launch.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "sluice/core/error.h"
#include "sluice/core/text.h"

namespace sluice {
namespace {

// These inherit a step's variables without being its tasks: the ranks of Open MPI's and of MPICH's
// mpirun, which reach other nodes through srun, and what is typed into the shell of `srun --pty`.
bool merely_inherits_step() {
  constexpr std::array kMarks{"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS", "SLURM_PTY_PORT"};
  return std::ranges::any_of(kMarks, [](const char* name) { return std::getenv(name) != nullptr; });
}

}  // namespace

void check_srun_tasks(int ranks, std::string_view library) {
  // Unlike SLURM_NTASKS, this is not set for a batch script or by salloc.
  const char* variable = std::getenv("SLURM_STEP_NUM_TASKS");
  if (variable == nullptr || merely_inherits_step()) return;
  const std::string_view tasks = variable;
  if (tasks == "1" || tasks == str(ranks)) return;
  throw InputError("srun started ", tasks, " tasks, but this one is in an MPI world of ", ranks,
                   ". Sluice was built with ", library,
                   ", so use srun --mpi=", library.starts_with("Open MPI") ? "pmix" : "pmi2",
                   " (srun --mpi=list shows what this cluster has), or mpirun");
}

void pose_as_separate_host() {
  setenv("NCCL_HOSTID", str("sluice-", getpid()).c_str(), /*replace=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
}

namespace {

std::string remedy(Launcher launcher, int cores) {
  if (launcher == Launcher::kSlurm) return str("Give srun --cpus-per-task=", cores);
  if (launcher == Launcher::kOther) return "Turn its binding off, as with -bind-to none";
  return str("Give mpirun --bind-to none, or --map-by slot:PE=", cores);
}

}  // namespace

Launcher find_launcher() {
  // First, because mpirun in a batch script passes Slurm's variables on.
  if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) return Launcher::kOpenMpi;
  return std::getenv("SLURM_STEP_ID") != nullptr ? Launcher::kSlurm : Launcher::kOther;
}

std::optional<std::string> binding_advice(Launcher launcher, const Topology& machine,
                                          const CoreMask& allowed, int ranks, double quota) {
  const int each = static_cast<int>(std::min<double>(machine.count_cores(), quota)) / ranks;
  if (machine.count_cores(allowed) > 1 || each < 2) return std::nullopt;
  return str("the launcher has bound a rank to one core, though its node has ", each,
             " for each rank. That slows the update and swapping. ", remedy(launcher, each));
}

}  // namespace sluice
