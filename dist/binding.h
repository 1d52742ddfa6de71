// Launchers bind each rank to one core unless told otherwise, which starves the update.
#pragma once

#include <optional>
#include <string>

#include "dist/topology.h"

namespace sluice {

enum class Launcher : uint8_t { kOpenMpi, kSlurm, kOther };

// What started this process, going by its environment.
Launcher find_launcher();

// What to tell the user, if `allowed` is one core though each of the node's ranks could have more.
// `quota` is as from cpu_quota().
std::optional<std::string> binding_advice(Launcher launcher, const Topology& machine,
                                          const CoreMask& allowed, int ranks, double quota);

}  // namespace sluice
