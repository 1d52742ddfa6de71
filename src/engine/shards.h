#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "sluice/dist/world.h"
#include "src/checkpoint/manifest.h"
#include "src/engine/executor.h"

namespace sluice {

// A rank's shards between steps, as fp32 whatever their tier and format. Each call first waits for
// pending updates.
class Shards {
 public:
  Shards(const ModelLayout& model, const Plan& plan, const Storage& storage, Executor& executor,
         World& world)
      : model_(model), plan_(plan), storage_(storage), executor_(executor), world_(world) {}

  enum class Units : uint8_t { kAll, kTrained };
  using Source = std::function<void(int unit, int64_t first, Buffer to)>;

  // Sets one part of this rank's shards. `source` is called from several threads, for fp32 pieces
  // of them, with where in the unit each starts. Frozen units have no moments.
  void load(StatePart part, const Source& source, Units units = Units::kAll);
  // Copies out, as fp32, from element `first` of this rank's shard on: a whole number of pages
  // into each array that stores the part.
  void read(int unit, StatePart part, int64_t first, Buffer to);
  // Lets `change` alter fp32 pieces of this rank's shard of a master. It is called as a Source is.
  void edit(int unit, const Source& change);
  // Both work shard by shard: reference = policy; reference += alpha * (policy - reference).
  void reset_reference();
  void mix_reference(double alpha);
  // Where in the unit the last step's gradient is first not finite. Nothing if it is finite
  // throughout, or if the plan stores no gradients. Collective.
  std::optional<int64_t> find_non_finite(int unit);

 private:
  Extent shard(Space space, int unit) const;
  StoredArray stored(StatePart part, int unit) const;
  // Submits a job for each trained unit, and waits for them.
  void for_trained_units(const std::function<Event(int unit)>& submit);

  const ModelLayout& model_;
  const Plan& plan_;
  const Storage& storage_;
  Executor& executor_;
  World& world_;
};

}  // namespace sluice
