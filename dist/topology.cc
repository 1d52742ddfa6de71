#include "dist/topology.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <tuple>

#include <hwloc.h>

#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"

#ifdef SLUICE_WITH_CUDA
#include <cuda_runtime_api.h>
#include <hwloc/cudart.h>
#endif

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

namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap make_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

Bitmap bitmap_of(const CoreMask& mask) {
  Bitmap bitmap = make_bitmap();
  for (unsigned core = 0; core < mask.size(); ++core) {
    if (mask[core]) hwloc_bitmap_set(bitmap.get(), core);
  }
  return bitmap;
}

CoreMask mask_of(hwloc_const_bitmap_t bitmap) {
  CoreMask mask;
  for (unsigned core = 0; core < mask.size(); ++core)
    mask[core] = hwloc_bitmap_isset(bitmap, core) != 0;
  return mask;
}

// The numbers of the objects of one type that have a hardware thread in `mask`.
std::vector<int> touched_by(hwloc_topology_t topology, hwloc_obj_type_t type,
                            const CoreMask& mask) {
  const Bitmap threads = bitmap_of(mask);
  std::vector<int> numbers;
  for (hwloc_obj_t it = nullptr;
       (it = hwloc_get_next_obj_by_type(topology, type, it)) != nullptr;) {
    if (hwloc_bitmap_intersects(it->cpuset, threads.get()) != 0) {
      numbers.push_back(static_cast<int>(it->os_index));
    }
  }
  return numbers;
}

}  // namespace

Topology::Topology() : handle_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) throw Error("cannot start hwloc: ", errno_text());
  handle_.reset(topology);
}

Topology::Topology(View view) : Topology() {
  if (view == View::kWholeMachine) {
    hwloc_topology_set_flags(handle_.get(), HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  }
  load();
}

Topology::Topology(const std::string& description) : Topology() {
  check(hwloc_topology_set_synthetic(handle_.get(), description.c_str()) == 0,
        "not a topology: ", description);
  load();
}

void Topology::load() {
  if (hwloc_topology_load(handle_.get()) != 0) {
    throw Error("hwloc cannot describe this machine: ", errno_text());
  }
}

int Topology::count_cores(const CoreMask& mask) const {
  return narrow<int>(touched_by(handle_.get(), HWLOC_OBJ_CORE, mask).size());
}

CoreMask Topology::cores_near_gpu([[maybe_unused]] int index) const {
  const Bitmap near = make_bitmap();
#ifdef SLUICE_WITH_CUDA
  if (hwloc_cudart_get_device_cpuset(handle_.get(), index, near.get()) != 0) return {};
#endif
  return mask_of(near.get());
}

std::optional<Home> Topology::choose_home(const CoreMask& allowed, const CoreMask& near) const {
  const auto nodes_of = [this](const CoreMask& mask) {
    return touched_by(handle_.get(), HWLOC_OBJ_NUMANODE, mask);
  };
  const CoreMask cores = allowed & near;
  if (cores.none() || nodes_of(near) == nodes_of(~CoreMask())) return std::nullopt;
  return Home{cores, nodes_of(cores)};
}

std::optional<Home> Topology::deal_cores(const CoreMask& allowed, std::span<const CoreMask> near,
                                         int rank) const {
  hwloc_topology_t topology = handle_.get();
  Home home{.nodes = touched_by(topology, HWLOC_OBJ_NUMANODE, near[rank])};
  const int64_t share = count_cores(allowed) / std::ssize(near);
  if (share == 0 || std::ranges::any_of(near, [](const CoreMask& it) { return it.none(); }) ||
      home.nodes == touched_by(topology, HWLOC_OBJ_NUMANODE, ~CoreMask()))
    return std::nullopt;

  std::vector<hwloc_obj_t> free;
  for (hwloc_obj_t core = nullptr;
       (core = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_CORE, core)) != nullptr;) {
    if ((mask_of(core->cpuset) & allowed).any()) free.push_back(core);
  }
  const auto take_nearest = [&](int taker, int64_t count) {
    const Bitmap own = bitmap_of(near[taker]);
    hwloc_obj_t gpu = hwloc_get_obj_covering_cpuset(topology, own.get());
    std::ranges::sort(free, {}, [&](hwloc_obj_t core) {
      const int depth =
          gpu != nullptr ? hwloc_get_common_ancestor_obj(topology, core, gpu)->depth : 0;
      return std::tuple(hwloc_bitmap_intersects(core->cpuset, own.get()) == 0, -depth,
                        core->logical_index);
    });
    for (hwloc_obj_t core : std::span(free).first(count)) {
      if (taker == rank) home.cores |= mask_of(core->cpuset) & allowed;
    }
    free.erase(free.begin(), free.begin() + count);
  };
  const auto own_part = [&](int taker) {
    return std::min(share,
                    count_cores(allowed & near[taker]) / std::ranges::count(near, near[taker]));
  };
  for (int taker = 0; taker < std::ssize(near); ++taker) take_nearest(taker, own_part(taker));
  for (int taker = 0; taker <= rank; ++taker) take_nearest(taker, share - own_part(taker));
  return home;
}

void Topology::move_to(const Home& home) const {
  hwloc_set_cpubind(handle_.get(), bitmap_of(home.cores).get(), HWLOC_CPUBIND_THREAD);
  const Bitmap nodes = make_bitmap();
  for (const int node : home.nodes) hwloc_bitmap_set(nodes.get(), node);
  // Without HWLOC_MEMBIND_STRICT this is a preference, so a large offload spills to other nodes.
  hwloc_set_membind(handle_.get(), nodes.get(), HWLOC_MEMBIND_BIND,
                    HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
}

#ifdef SLUICE_WITH_CUDA
GpuId gpu_id(int index) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index)) {
    throw Error("CUDA failed to describe GPU ", index, ": ", cudaGetErrorString(status));
  }
  return std::to_array(properties.uuid.bytes);
}
#endif

}  // namespace sluice
