// A machine's cores and NUMA nodes, as hwloc sees them. All numbers are the kernel's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dist/cores.h"

struct hwloc_topology;

namespace sluice {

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

  // Moves the calling thread, and with it all that it starts from now on. Only speed is at stake,
  // so a refusal (containers forbid memory policies) is passed over.
  void move_to(const Home& home) const;

 private:
  Topology();
  void load();

  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> handle_;
};

}  // namespace sluice
