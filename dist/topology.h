// A machine's cores, NUMA nodes and GPUs, and a rank's share of them. Cores and nodes have the
// kernel's numbers.
#pragma once

#include <array>
#include <bitset>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

struct hwloc_topology;

namespace sluice {

using CoreMask = std::bitset<8192>;  // the most that Linux can be built for

// The cores on which the calling thread may run.
CoreMask allowed_cores();

// The cores' worth of time that this process's cgroup and its ancestors allow, in version 1 or 2.
// Infinite if there is no quota. `root` holds proc/ and sys/.
double cpu_quota(const std::filesystem::path& root = "/");

// The threads for the rank with the mask `own`, one of a node's `masks`: each core is divided among
// the ranks that may use it, and `quota` among them all. At least 1.
int share_of_cores(const CoreMask& own, std::span<const CoreMask> masks, double quota);

// That, for a process that has the node to itself.
int usable_cores();

// Where a rank's threads run, and where its memory comes from while there is some.
struct Home {
  CoreMask cores;
  std::vector<int> nodes;
};

class Topology {
 public:
  enum class View : uint8_t { kOwnCgroup, kWholeMachine };

  explicit Topology(View view);
  // An imagined machine, in hwloc's synthetic form: "package:2 [numa] core:4 pu:2".
  explicit Topology(const std::string& description);

  // The physical cores that have a hardware thread in `mask`.
  int count_cores(const CoreMask& mask = ~CoreMask()) const;

  // The hardware threads next to a GPU. None if that is unknown.
  CoreMask cores_near_gpu(int index) const;

  // For a rank that may use `allowed`, and whose GPU is next to `near`. Empty if it should stay as
  // it is: all nodes are equally near, or the launcher gave it no core on one that is.
  std::optional<Home> choose_home(const CoreMask& allowed, const CoreMask& near) const;

  // For ranks that may all use `allowed`: an equal share of its cores, first those next to the
  // rank's GPU and then the nearest that are left. The memory is the GPU's. `near` has each rank's.
  // Empty if all nodes are equally near, or there are fewer cores than ranks.
  std::optional<Home> deal_cores(const CoreMask& allowed, std::span<const CoreMask> near,
                                 int rank) const;

  // Moves the calling thread, and with it all that it starts from now on. Only speed is at stake,
  // so a refusal (containers forbid memory policies) is passed over.
  void move_to(const Home& home) const;

 private:
  Topology();
  void load();

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> handle_;
};

// A GPU's UUID. Unlike its index, it is the same in every process, whichever GPUs each one sees.
using GpuId = std::array<char, 16>;

GpuId gpu_id(int index);  // only in builds with SLUICE_WITH_CUDA

}  // namespace sluice
