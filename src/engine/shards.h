#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "sluice/dist/world.h"
#include "src/engine/executor.h"

namespace sluice::engine {

// A rank's shards between steps, as fp32 whatever their tier and format. Each call but snapshot()
// first waits for pending updates.
class Shards {
 public:
  Shards(const plan::ModelLayout& model, const plan::Plan& plan, const Storage& storage,
         Executor& executor, World& world)
      : model_(model), plan_(plan), storage_(storage), executor_(executor), world_(world) {}

  enum class Units : uint8_t { kAll, kTrained };
  using Source = std::function<void(int unit, int64_t first, Buffer to)>;

  // Sets one part of this rank's shards. `source` is called from several threads, for fp32 pieces
  // of them, with where in the unit each starts. A packed unit's pieces are its own bytes. Frozen
  // units have no moments.
  void load(optim::StatePart part, const Source& source, Units units = Units::kAll);
  // Copies out, as fp32, from element `first` of this rank's shard on: a whole number of pages
  // into each array that stores the part.
  void read(int unit, optim::StatePart part, int64_t first, Buffer to);
  // Shows `use` all of one part of this rank's shard, as the pending update leaves it. That goes on
  // in the background, in the order of the calls, and holds back only the unit's next update.
  void snapshot(int unit, optim::StatePart part, const PieceVisitor& use,
                const std::function<void(const std::exception_ptr&)>& on_failure);
  // Lets `change` alter fp32 pieces of this rank's shard of a master. It is called as a Source is.
  void edit(int unit, const Source& change);
  // Shows every rank all of the unit's master, a few MiB at a time: some pieces of the
  // shards, each with where in the unit it starts. Collective.
  struct Piece {
    int64_t first = 0;
    Buffer values;
  };
  void gather_master(int unit, const std::function<void(std::span<const Piece>)>& visit);
  // Both work shard by shard: shadow = weights; shadow += alpha * (weights - shadow).
  void reset_shadow();
  void mix_shadow(double alpha);
  // Where in the unit the last step's gradient is first not finite. Nothing if it is finite
  // throughout, or if the plan stores no gradients. Collective.
  std::optional<int64_t> find_non_finite(int unit);

 private:
  Extent shard(plan::Space space, int unit) const;
  int own_shard() const { return plan_.mesh.shard_of(world_.rank()); }
  StoredArray stored(optim::StatePart part, int unit) const;
  // Submits a job for each trained unit, and waits for them.
  void for_trained_units(const std::function<Event(int unit)>& submit);

  const plan::ModelLayout& model_;
  const plan::Plan& plan_;
  const Storage& storage_;
  Executor& executor_;
  World& world_;
};

}  // namespace sluice::engine
