#include "dist/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>

#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

// For no quota, version 2 writes "max" and version 1 writes -1.
double quota_of(const fs::path& group) {
  double time = 0;
  double period = 0;
  if (std::ifstream both(group / "cpu.max"); both) {
    both >> time >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> time;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? time / period : kNoQuota;
}

}  // namespace

CoreMask allowed_cores() {
  CoreMask mask;
  std::array<cpu_set_t, CoreMask().size() / CPU_SETSIZE> sets{};
  if (sched_getaffinity(0, sizeof(sets), sets.data()) != 0) {
    throw Error("cannot find the cores that this process may use: ", errno_text());
  }
  for (size_t core = 0; core < mask.size(); ++core) {
    mask[core] = CPU_ISSET_S(core, sizeof(sets), sets.data());
  }
  return mask;
}

double cpu_quota(const fs::path& root) {
  double quota = kNoQuota;
  for (const fs::path& group : cgroup_folders(root)) quota = std::min(quota, quota_of(group));
  return quota;
}

int share_of_cores(const CoreMask& own, std::span<const CoreMask> masks, double quota) {
  double cores = 0;
  for (size_t core = 0; core < own.size(); ++core) {
    if (!own[core]) continue;
    const auto users =
        std::ranges::count_if(masks, [core](const auto& mask) { return mask[core]; });
    cores += 1 / static_cast<double>(users);
  }
  constexpr double kRounding = 1e-6;  // six thirds must make two
  cores = std::min(cores, quota / static_cast<double>(masks.size()));
  return std::max(1, static_cast<int>(cores + kRounding));
}

int usable_cores() {
  const CoreMask own = allowed_cores();
  return share_of_cores(own, {&own, 1}, cpu_quota());
}

}  // namespace sluice
