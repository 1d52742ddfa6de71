#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/dist/communicator.h"

namespace sluice {

class Transport;

// The ranks of a job. Under mpirun or srun it starts MPI and finalizes it; with no launcher it is
// one rank and never touches MPI. A process makes one that way.
//
// All but the accessors and abort() are collective and blocking, and belong to one thread.
class World {
 public:
  // An InputError if srun's tasks have not all joined one MPI world.
  World();
  explicit World(std::unique_ptr<Transport> transport);  // see borrow.h
  ~World();

  int rank() const;
  int size() const;
  int local_rank() const;  // among the ranks of this node
  int local_size() const;
  // The cores that this rank should keep busy: its affinity mask, divided among the node's ranks
  // that share it, and within the cgroup's CPU quota. At least 1. open_device() may change it.
  int threads() const;

  // Opens this rank's device; with no `kind`, a GPU if any rank has one. A node's ranks take its
  // GPUs in turn, unless `gpu` says which. Two ranks on one GPU are an InputError, unless
  // SLUICE_TEST_SHARE_GPU is set. SLUICE_TEST_CHAOS=SEED selects the device's test mode.
  //
  // On the first call, the calling thread and those that it starts later move to an equal share of
  // the node's cores, as near to the GPU as can be, and their memory to its NUMA node. That call
  // also warns if the launcher has left a rank one core.
  std::unique_ptr<Device> open_device(std::optional<DeviceKind> kind,
                                      std::optional<int> gpu = std::nullopt);

  // Collectives on `device`'s memory: NCCL for a GPU, MPI for the CPU. Must not outlive either.
  std::shared_ptr<Communicator> connect(Device& device);
  // Likewise, among `members`, which are numbered in that order. Each of them gives the same list.
  std::shared_ptr<Communicator> connect(Device& device, const std::vector<int>& members);

  // Agreements, in host memory.
  void all_reduce(std::span<double> values, Reduction reduction);
  void all_gather(Buffer whole, Buffer shard);
  std::vector<uint64_t> all_gather(uint64_t number);
  std::vector<std::string> all_gather(const std::string& text);
  void broadcast(Buffer values, int root = 0);
  std::string broadcast(const std::string& text, int root = 0);

  // Runs `work`, which must not communicate, on every rank. If it throws on any, all ranks throw
  // the lowest such rank's Error or InputError, so the job can end in order with one message.
  // The message names that rank, unless it is the first.
  void together(const std::function<void()>& work);
  // Likewise, but only rank 0 runs `work`, and all ranks get its result. The others sleep.
  std::string on_first_rank(const std::function<std::string()>& work);
  // Unless all ranks pass the same `text`, all throw an InputError that names the first rank to
  // differ from rank 0, and the line. `what` names the text: "the config".
  void require_same(const std::string& text, const std::string& what);
  // Whether `error` was thrown on every rank, by one of the three above.
  bool is_shared(const std::exception& error) const;

  // From now on only the first rank prints progress and warnings. The others' warnings reach it at
  // the next of the three above, and it leaves out those that it has printed already.
  void speak_as_one();

  // Ends every rank at once, for a failure that the others cannot know of.
  [[noreturn]] void abort(int exit_status);

 private:
  friend class Watchdog;
  Transport* transport() const;  // null with no launcher
  const Communicator& agreements() const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice
