// The engine's work for pipelines.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sluice/offload/pipeline.h"
#include "src/engine/storage.h"
#include "src/optim/adam.h"
#include "src/optim/state.h"
#include "src/plan/schedule.h"

namespace sluice::engine {

// Elements of a unit that are updated alike. Its ends are aligned as parameters are.
struct UpdatedRange {
  int64_t first = 0;
  int64_t end = 0;
  int64_t decayed = 0;  // weight decay applies up to here
  optim::AdamStep adam;
};
using UpdatedRanges = std::vector<std::vector<UpdatedRange>>;  // by unit

// One step's update. Its jobs are queued before the norm is known, so that their state is read
// ahead; they touch nothing until `decided` is finished, and the other fields are final by then.
struct StepDecision {
  UpdatedRanges ranges;
  float gradient_scale = 1;
  bool apply = false;
  Promise decided;
};

// For a kUpdate of the unit's shard of that number.
Job update_job(const plan::Operation& update, const Storage& storage, const plan::UnitLayout& unit,
               int own_shard, std::shared_ptr<const StepDecision> decision);

// For a kAccumulate whose sum rests off the device.
Job accumulate_job(const plan::Operation& operation, const Storage& storage);

// Gets a piece of an array as fp32 in host memory, and where in the array it starts.
using PieceVisitor = std::function<void(int64_t first, Buffer piece)>;

// A rank's shard of one part of the state, as optim/state.h stores it.
struct StoredArray {
  Extent values;
  Extent companion;  // may be empty
  optim::StatePart part = optim::StatePart::kMaster;

  int64_t group() const { return companion.empty() ? 1 : values.elements() / companion.elements(); }
  StoredArray slice(int64_t first, int64_t count) const;
};

// The visitor fills the array, reads it or changes it. It fills packed weights with their bytes.
Job write_job(const StoredArray& array, PieceVisitor fill);
Job read_job(const StoredArray& array, PieceVisitor use);
Job edit_job(const StoredArray& array, PieceVisitor change);

// shadow = (1 - alpha) * shadow + alpha * master. With 1, the shadow may hold anything.
Job mix_job(const StoredArray& shadow, const StoredArray& master, float alpha);

}  // namespace sluice::engine
