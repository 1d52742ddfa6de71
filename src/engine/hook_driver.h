#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "src/engine/parameter_store.h"
#include "src/engine/rendezvous.h"

namespace sluice::engine {

// Drives a store for a model that autograd runs, and whose order of blocks shows only as it goes.
// Ranks need not make the same calls, but for those that say so.
//
// Whole units are LibTorch's tensors here, not ranges of a workspace, because the model may keep a
// view of one for as long as it likes. They may be used on the caller's current stream.
class HookDriver {
 public:
  enum class Direction : uint8_t { kForward, kBackward };

  // Parameters that are updated alike.
  struct Group {
    std::vector<plan::ParameterId> parameters;
    OptimizerConfig config;
    bool decays_all = false;  // also biases and norms
  };

  // Both must outlive it. Collective.
  HookDriver(ParameterStore& store, Rendezvous& rendezvous);
  HookDriver(const HookDriver&) = delete;
  HookDriver& operator=(const HookDriver&) = delete;
  ~HookDriver();

  // The whole weights of each of the block's units. The block that came next the last time begins
  // to arrive.
  std::vector<at::Tensor> acquire(int block, Direction direction);
  // Adds `factor` times `part` to the parameter's gradient on this rank.
  void add_gradient(plan::ParameterId id, const at::Tensor& part, double factor);
  // Adds what the ranks have of the unit's gradient to the step's, and lets go of it.
  void hand_in(int unit);

  // As in Rendezvous.
  void pause() { rendezvous_.pause(); }

  // All ranks call these four.

  // As Rendezvous::meet(). After it, the store may be used directly.
  void meet(const std::string& place);
  void use_shadow_weights(bool shadow);
  void discard_gradients();
  // Like PyTorch's optimizers, it leaves out a parameter that has had no gradient on any rank, and
  // does not count the step for it. The gradients are gone afterwards.
  StepResult step(std::span<const Group> groups, StepSettings settings);

  // By name, how many of the store's updates have left a parameter out. Checkpoints need that.
  std::map<std::string, int64_t>& missed_updates() { return missed_updates_; }
  ParameterStore& store() const { return store_; }

 private:
  struct Arrival {
    std::map<int, at::Tensor> wholes;  // by unit, but for those that are computed with in place
    bool is_complete = false;
  };
  struct Gradient {
    at::Tensor whole;           // what this rank has yet to hand in, if anything
    bool is_stored = false;     // some rank has handed in a part, in this step
    std::vector<double> marks;  // by parameter: 1 if it has had one on this rank
  };

  int blocks() const { return narrow<int>(store_.layout().blocks.size()); }
  int request_for(int block, Direction direction) const;
  int block_of(int request) const;
  void serve(int request);

  std::optional<int> predict_next(int request);
  void bring(int request);
  Arrival& begin_arrival(int block);
  void drop_arrivals(std::initializer_list<int> but_for);

  at::Tensor whole_gradient(int unit);
  void reduce(int unit);
  void drop_leaving();
  void forget_gradients();
  UpdatedRanges ranges_of(std::span<const Group> groups) const;

  plan::Place shard_of(int unit) const;  // of its weights
  plan::Place place_of(plan::Space space, int unit) const;
  void submit(plan::Schedule schedule);

  ParameterStore& store_;
  Rendezvous& rendezvous_;
  int id_;
  std::vector<int> block_of_unit_;

  // These follow from the requests that have been served, so they are the same on all ranks.
  bool uses_shadow_ = false;
  std::map<int, Arrival> arrivals_;  // by block
  std::pair<int, int> last_two_{-1, -1};
  std::map<std::pair<int, int>, std::optional<int>> successors_;

  std::set<int> in_use_;  // units that have been computed with in place, since the last meeting
  std::vector<Gradient> gradients_;                    // by unit
  std::optional<std::pair<int, at::Tensor>> leaving_;  // the last unit that was handed in
  std::map<std::string, int64_t> missed_updates_;
  int64_t undrained_operations_ = 0;
};

}  // namespace sluice::engine
