// A Python program's ranks, and its sharded modules. Nothing here calls Python, but through the
// functions that it is given.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/runtime/checkpointer.h"

namespace sluice::python {

class Module;

// A process has one.
class Job {
 public:
  explicit Job(std::unique_ptr<Transport> transport);  // null under mpirun or srun, or alone

  // As in Rendezvous. After it, the world may be used directly.
  void meet(const std::string& place) { rendezvous_.meet(place); }
  // Ends all modules, and leaves the other ranks. Nothing may be used afterwards. Collective.
  void close();

  // `blocks` is as for layout_of_blocks(). Collective.
  std::shared_ptr<Module> shard(const config::Config& config, const Json& blocks);

  // Gives back the memory of those that all ranks have let go of. Collective.
  void drop_unused_modules();

  World& world() { return *world_; }

 private:
  std::unique_ptr<World> world_;
  engine::Rendezvous rendezvous_;
  std::optional<Watchdog> watchdog_;
  // A rank that has let go of one must still serve those that have not.
  std::vector<std::shared_ptr<Module>> modules_;
};

// Collective, but for the accessors.
class Module {
 public:
  Module(World& world, engine::Rendezvous& rendezvous, config::Config config, const Json& blocks);

  // `whole` gives each tensor on the host, with the same values on every rank.
  void load(const std::function<at::Tensor(const std::string& name)>& whole);
  engine::StepResult step(std::span<const engine::HookDriver::Group> groups);
  // Leaves Adam as it was before the first step, and keeps the weights.
  void reset_optimizer();
  std::vector<at::Tensor> gather(int unit);

  // The first rank's `add_files` writes into the checkpoint.
  void save(const std::filesystem::path& output,
            const std::function<void(const std::filesystem::path&)>& add_files);
  // Returns the checkpoint that it has resumed from, if there is any.
  std::optional<std::filesystem::path> resume(const std::filesystem::path& output);

  void close();
  engine::HookDriver& driver() const { return *runtime().hooks(); }
  const config::Config& config() const { return config_; }
  const std::string& memory_table() const { return memory_table_; }
  int64_t steps() const { return steps_; }

 private:
  runtime::Runtime& runtime() const;

  config::Config config_;
  std::unique_ptr<Device> device_;
  plan::ModelLayout layout_;
  std::string memory_table_;
  std::unique_ptr<runtime::Runtime> runtime_;
  std::optional<runtime::Checkpointer> checkpointer_;
  std::string frozen_digest_;  // of what no checkpoint holds
  int64_t steps_ = 0;
};

}  // namespace sluice::python
