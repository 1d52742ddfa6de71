#include "dist/binding.h"

#include <algorithm>
#include <cstdlib>

#include "sluice/core/text.h"

namespace sluice {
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
