// What the planner is asked, and what it answers.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "sluice/core/error.h"
#include "sluice/core/json.h"
#include "sluice/offload/pipeline.h"
#include "sluice/optim/config.h"
#include "sluice/plan/config.h"
#include "src/plan/batch_split.h"
#include "src/plan/layout.h"
#include "src/plan/mesh.h"

namespace sluice::plan {

struct GenerationRequest {
  int64_t sequences = 0;           // over all ranks, in one call
  std::optional<int64_t> at_once;  // on one rank
  bool is_frequent = false;        // so it is worth offloading state to keep the weights gathered
};

// What the user has fixed. An empty optional is the planner's to choose.
struct PlanRequest {
  int64_t global_batch = 1;
  std::optional<int64_t> micro_batch;
  std::optional<int64_t> sweep;
  Overlap overlap = Overlap::kForward;
  MemoryConfig memory;  // its budgets and paths are in the Machine
  GenerationRequest generation;
  std::optional<int64_t> micro_tokens;
  std::optional<StepSizes> data;  // without it, rows are taken to be full
  std::optional<int> shard_ranks;

  // With no shard_ranks it is flat, which takes the least memory.
  Mesh mesh(const ModelLayout& model, int ranks) const {
    const int shards = shard_ranks.value_or(ranks);
    return {shards, ranks / shards, model.expert_parallel};
  }
};

struct Placement {
  Tier weights = Tier::kDevice;  // the shadow weights too
  Tier gradients = Tier::kDevice;
  Tier optimizer = Tier::kDevice;
};

// What becomes of the saved activations, in sweeps of up to some size.
struct ActivationPlan {
  SweepSize size;
  std::vector<std::vector<StashPolicy>> saved;  // by block and entry
};

// How a rank generates. Its tensors and those of training never exist together.
struct GenerationPlan {
  int64_t sequences = 0;  // at once; like the batch split, it can change the last bits
  int64_t cached = 0;     // how many of the full length the cache has room for
  int64_t tokens = 0;     // the most in one pass through the model
  bool gathered = false;  // else every pass brings in the weights again
};

// Every choice about a run's memory and order of work. All ranks have the same one.
struct Plan {
  DeviceKind device = DeviceKind::kCpu;
  Mesh mesh;
  BatchSplit split;
  Overlap overlap = Overlap::kForward;
  std::vector<Placement> units;
  // A sweep follows the first that covers it, so only the rare large ones pay for their size.
  std::vector<ActivationPlan> activations;
  PipelineShape update_lanes;
  PipelineShape transfer_lanes;  // for all other work that needs a thread: disk, sums, loading
  GenerationPlan generation;
  StepSizes data;
  int64_t spare_host_bytes = 0;  // of the budget: a snapshot may wait there for the disk
  // Under hooks, which learn the activations' sizes only as they go: the room that those have.
  struct AutogradRoom {
    int64_t device_bytes = 0;
    int64_t host_bytes = 0;
  };
  std::optional<AutogradRoom> autograd;
  // If the planner has chosen the mesh: the predicted seconds of a step with each that fits, by its
  // shards.
  std::map<int, double> seconds_by_mesh;

  // The ranks whose shards of a unit are gathered together.
  int gathered_shards(const UnitLayout& unit) const { return mesh.shards / unit.parts; }

  // `micro_tokens` has the tokens that a rank holds of each of a sweep's micro-batches.
  const ActivationPlan& activations_for(std::span<const int64_t> micro_tokens) const;
  // Of a step of the usual size.
  int usual_micro_batches() const;
  int usual_sweeps() const { return narrow<int>(ceil_div(usual_micro_batches(), split.sweep)); }

  // Else each unit's gradient is applied from the workspace as soon as it is reduced.
  bool stores_gradients() const { return overlap != Overlap::kBackward || split.sweeps > 1; }
  // With one shard there is nothing to reduce, so a sweep can go on adding to the step's sum, with
  // no clear before it and no accumulation after. docs/architecture.md says why only the shortest
  // sweeps do.
  bool keeps_running_sum() const {
    return mesh.shards == 1 && split.sweep == 1 && split.sweeps > 1 && !autograd;
  }
  // The last sweep of several starts from what the earlier ones have summed, so that only the whole
  // sum crosses to the replicas. Hooks do not know which sweep is the last.
  bool resumes_sum_for_replicas() const {
    return mesh.replicas > 1 && split.sweeps > 1 && !autograd;
  }
  // Of a finished gradient. A sum that is still growing is never rounded.
  DType gradient_type(const ModelLayout& model) const;
  // Where the update finds a unit's gradient.
  Tier gradient_tier(int unit) const;
  // Whether the unit's weights can be computed with where they rest.
  bool computes_in_place(int unit) const;
  // Whether backward can add to the unit's gradient where it rests.
  bool sums_in_place(int unit) const;
  // Whether any of what the update reads for this unit is on the disk.
  bool updates_from_disk(int unit) const;
};

// What each "auto" became, for summary.json and `sluice plan`. It speaks of a usual step.
Json describe(const Plan& plan, const ModelLayout& model);

}  // namespace sluice::plan
