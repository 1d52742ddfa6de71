// The mistakes that are easy to make with mpirun and srun.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "dist/topology.h"

namespace sluice {

// With the wrong --mpi flag, srun starts every task as rank 0 of 1. Each would train alone, into
// the same folder, and report success.
//
// Throws an InputError if srun itself started this process, as one of several tasks, and their
// number is not `ranks`. `library` is as from mpi_version().
void check_srun_tasks(int ranks, std::string_view library);

// For tests. NCCL refuses two ranks on one GPU of one host. So each process poses as a host of its
// own, and they talk over the loopback interface.
void pose_as_separate_host();

enum class Launcher : uint8_t { kOpenMpi, kSlurm, kOther };

// What started this process, going by its environment.
Launcher find_launcher();

// Launchers bind each rank to one core unless told otherwise, which starves the update.
//
// What to tell the user, if `allowed` is one core though each of the node's ranks could have more.
// `quota` is as from cpu_quota().
std::optional<std::string> binding_advice(Launcher launcher, const Topology& machine,
                                          const CoreMask& allowed, int ranks, double quota);

}  // namespace sluice
