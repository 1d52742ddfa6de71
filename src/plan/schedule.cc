#include "src/plan/schedule.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "src/plan/lanes.h"
#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

using Holds = Lease::Holds;

Operation update_of(const ModelLayout& model, const Plan& plan, int unit, const Place& gradient) {
  Operation update{Action::kUpdate,
                   Queue::kUpdateLanes,
                   {gradient, squared_norm_place(Tier::kHost, unit)},
                   {},
                   unit};
  for (const Space space : kUpdatedSpaces) {
    update.writes.push_back(shard_place(model, plan, space, unit));
  }
  update.sites = update_sites(model, plan, unit);
  return update;
}

// How a unit's weights reach the device, and how its gradient leaves it.
class UnitTraffic {
 public:
  UnitTraffic(const ModelLayout& model, const Plan& plan, int rank, SweepKind kind)
      : model_(model), plan_(plan), rank_(rank), kind_(kind) {}

  Schedule take() { return std::move(schedule_); }
  void add(Operation operation) { schedule_.push_back(std::move(operation)); }
  Place shard(Space space, int unit) const { return shard_place(model_, plan_, space, unit); }
  Place weights_of(int unit) const {
    const Place copy = shard(Space::kShadow, unit);
    return kind_.shadow && copy.elements > 0 ? copy : shard(Space::kWeights, unit);
  }
  Place own_slice(const Place& whole) const {
    const int shards = plan_.gathered_shards(model_.units[whole.unit]);
    const int64_t each = whole.elements / shards;
    return whole.slice(plan_.mesh.shard_of(rank_) % shards * each, each);
  }
  Queue queue_among_shards(int unit) const {
    return model_.units[unit].parts > 1 ? Queue::kExperts : Queue::kCollective;
  }

  // Whether this sweep adds to the sum that the earlier ones left, instead of starting from zero.
  bool continues_sum() const {
    return !kind_.first &&
           (plan_.keeps_running_sum() || (kind_.last && plan_.resumes_sum_for_replicas()));
  }

  void fetch(const Place& from, Tier tier, const Place& to) {
    const Queue queue = tier == Tier::kNvme ? Queue::kTransferLanes : Queue::kToDevice;
    add({Action::kFetch, queue, {from}, {to}, to.unit});
  }

  void begin_acquiring(const Place& whole) {
    const Place mine = weights_of(whole.unit);
    const Tier tier = plan_.units[whole.unit].weights;
    if (tier != Tier::kDevice) fetch(mine, tier, own_slice(whole));
    if (tier != Tier::kNvme) gather(whole, tier == Tier::kDevice ? mine : own_slice(whole));
  }

  // A GPU's stream cannot wait for a disk read, so submitting this gather blocks until that is
  // done.
  void finish_acquiring(const Place& whole) {
    if (plan_.units[whole.unit].weights == Tier::kNvme) gather(whole, own_slice(whole));
  }

  void gather(const Place& whole, const Place& mine) {
    if (plan_.mesh.shards > 1)
      add({Action::kGather, queue_among_shards(whole.unit), {mine}, {whole}, whole.unit});
  }

  // Returns this rank's slice, which then has the sum over the shards, and in the last sweep
  // over the replicas too.
  Place reduce(const Place& gradient) {
    const Place reduced = own_slice(gradient);
    if (plan_.mesh.shards > 1) {
      add({Action::kReduceScatter,
           queue_among_shards(gradient.unit),
           {gradient},
           {reduced},
           gradient.unit});
    }
    if (plan_.mesh.replicas > 1 && kind_.last)
      add({Action::kAllReduce, Queue::kReplicas, {}, {reduced}, gradient.unit});
    return reduced;
  }

  // Takes this sweep's `reduced` shard to where the step's sum rests, which it returns.
  Place sum_up(const Place& reduced, const Place& in_transit) {
    const int unit = reduced.unit;
    const Place sum = plan_.stores_gradients() ? shard(Space::kGradients, unit) : in_transit;
    const Tier tier = plan_.gradient_tier(unit);
    if (tier == Tier::kDevice) {
      if (kind_.last || !plan_.sums_in_place(unit)) accumulate(reduced, sum, Tier::kDevice);
      store_squared_norm(unit);
    } else if (adds_to_earlier()) {
      store_squared_norm(unit);  // still zero, which resets the host's cell
      accumulate(reduced, sum, Tier::kHost);
    } else {
      if (kind_.last) accumulate(reduced, in_transit, Tier::kDevice);
      store_squared_norm(unit);
      const Queue queue = tier == Tier::kHost ? Queue::kToHost : Queue::kTransferLanes;
      add({Action::kStore, queue, {in_transit}, {sum}, unit});
    }
    return sum;
  }

  bool adds_to_earlier() const { return !kind_.first && !continues_sum(); }

  // The last sweep also takes the squared norm, on whichever side the sum is finished.
  void accumulate(const Place& part, const Place& sum, Tier side) {
    const Queue queue = side == Tier::kDevice ? Queue::kAccumulate : Queue::kTransferLanes;
    Operation operation{Action::kAccumulate, queue, {part}, {sum}, part.unit};
    operation.add = adds_to_earlier();
    if (kind_.last) operation.writes.push_back(squared_norm_place(side, part.unit));
    add(std::move(operation));
  }

  void clear_squared_norm(int unit) {
    add({Action::kClear, Queue::kAccumulate, {}, {squared_norm_place(Tier::kDevice, unit)}, unit});
  }

  void store_squared_norm(int unit) {
    if (!kind_.last) return;
    const Place cell = squared_norm_place(Tier::kDevice, unit);
    add({Action::kStore,
         Queue::kAccumulate,
         {cell},
         {squared_norm_place(Tier::kHost, unit)},
         unit});
  }

 protected:
  const ModelLayout& model_;
  const Plan& plan_;
  int rank_;
  SweepKind kind_;

 private:
  Schedule schedule_;
};

class SweepBuilder : UnitTraffic {
 public:
  SweepBuilder(const ModelLayout& model, const Plan& plan, const Workspace& workspace, int rank,
               SweepKind kind, std::span<const int64_t> micro_tokens)
      : UnitTraffic(model, plan, rank, kind),
        workspace_(workspace),
        phases_(model),
        micro_tokens_(micro_tokens),
        activations_(kind.training ? &plan.activations_for(micro_tokens) : nullptr),
        phase_count_(kind.training ? phases_.count() : phases_.head() + 1) {}

  Schedule build() && {
    if (kind_.training && kind_.last) {
      const Place cells = squared_norm_place(Tier::kDevice, 0).slice(0, std::ssize(model_.units));
      add({Action::kClear, Queue::kAccumulate, {}, {cells}});
    }
    prefetch(0);
    gather_from_disk(0);
    for (int phase = 0; phase < phase_count_; ++phase) {
      prefetch(phase + 1);
      compute(phase);
      gather_from_disk(phase + 1);
      for (const int unit : block_at(phase).units) retire(unit, phase);
    }
    return take();
  }

 private:
  // One micro-batch at one phase.
  struct Visit {
    int phase;
    int micro_batch;
  };

  const BlockLayout& block_at(int phase) const { return model_.blocks[phases_.block(phase)]; }
  // Fetching

  std::vector<Place> due_at(int phase, Holds holds) const {
    std::vector<Place> due;
    for (const int unit : phase < phase_count_ ? block_at(phase).units : std::vector<int>()) {
      const Lease* lease = workspace_.find(holds, unit, phase);
      if (lease != nullptr && lease->first_use == phase) due.push_back(lease->place);
    }
    return due;
  }

  // What is due at `phase`, and frozen weights that may be due later.
  void prefetch(int phase) {
    for (const Lease& lease : workspace_.leases) {
      const bool sets_out = lease.begin() == phase - 1 && lease.first_use < phase_count_;
      if (lease.holds == Holds::kWeights && sets_out) begin_acquiring(lease.place);
    }
    if (!continues_sum()) return;
    for (const Place& sum : due_at(phase, Holds::kGradient)) {
      if (plan_.sums_in_place(sum.unit)) continue;
      if (plan_.mesh.shards > 1) add({Action::kClear, Queue::kCompute, {}, {sum}, sum.unit});
      fetch(shard(Space::kGradients, sum.unit), plan_.gradient_tier(sum.unit), own_slice(sum));
    }
  }

  // It comes after the phase's compute, so that the GPU has work meanwhile.
  void gather_from_disk(int phase) {
    for (const Place& whole : due_at(phase, Holds::kWeights)) finish_acquiring(whole);
  }

  // Compute

  void compute(int phase) {
    const bool differentiates = kind_.training && phase >= phases_.head();
    std::vector<Place> weights;
    std::vector<Place> gradients;
    for (const int unit : block_at(phase).units) {
      if (phase <= phases_.head() || block_at(phase).backward_reads_weights) {
        const Lease* lease = workspace_.find(Holds::kWeights, unit, phase);
        weights.push_back(lease != nullptr ? lease->place : weights_of(unit));
      }
      if (!differentiates || model_.units[unit].frozen()) continue;
      const Lease* lease = workspace_.find(Holds::kGradient, unit, phase);
      gradients.push_back(lease->place);
      if (lease->first_use == phase && !continues_sum())
        add({Action::kClear, Queue::kCompute, {}, {lease->place}, unit});
    }

    for (int micro_batch = 0; micro_batch < std::ssize(micro_tokens_); ++micro_batch) {
      const Visit visit{phase, micro_batch};
      swap_in_ahead_of(visit);
      if (phase > phases_.head() && has(visit, StashPolicy::kRecompute)) {
        add_at(visit, {Action::kRecompute, Queue::kCompute, weights, {saved(visit)}});
      }
      const Action elsewhere = phase < phases_.head() ? Action::kForward : Action::kBackward;
      Operation run{phase == phases_.head() ? Action::kLoss : elsewhere, Queue::kCompute, weights,
                    gradients};
      run.writes.push_back(saved(visit));
      add_at(visit, std::move(run));
      swap_out_after(visit);
    }
  }

  // Activations. A swap runs beside the neighbouring visit, so at most one extra is on the device.

  Place saved(Visit visit) const {
    return {Space::kSaved, phases_.block(visit.phase), visit.micro_batch, 1};
  }

  bool has(Visit visit, StashPolicy policy) const {
    return kind_.training &&
           std::ranges::count(activations_->saved[phases_.block(visit.phase)], policy) > 0;
  }

  bool swaps(Visit visit) const {
    return has(visit, StashPolicy::kHost) || has(visit, StashPolicy::kNvme);
  }

  void add_at(Visit visit, Operation operation) {
    operation.block = phases_.block(visit.phase);
    operation.micro_batch = visit.micro_batch;
    add(std::move(operation));
  }

  Place slot_of(Visit visit, StashPolicy policy) const {
    const int block = phases_.block(visit.phase);
    Place slot = swap_place(model_, plan_, policy, block).slice(0, 0);
    for (const int64_t tokens : micro_tokens_.first(visit.micro_batch + 1)) {
      slot =
          slot.slice(slot.elements, swap_slot_bytes(model_, *activations_, policy, block, tokens));
    }
    return slot;
  }

  void add_swaps(Visit visit, Action action) {
    const bool out = action == Action::kSwapOut;
    for (const StashPolicy policy : {StashPolicy::kHost, StashPolicy::kNvme}) {
      if (!has(visit, policy)) continue;
      const Place slot = slot_of(visit, policy);
      const Queue stream = out ? Queue::kToHost : Queue::kToDevice;
      add_at(visit, {action,
                     policy == StashPolicy::kHost ? stream : Queue::kTransferLanes,
                     {out ? saved(visit) : slot},
                     {out ? slot : saved(visit)}});
    }
  }

  void swap_out_after(Visit visit) {
    if (leaving_) add_at(*leaving_, {Action::kDrop, Queue::kCompute, {}, {saved(*leaving_)}});
    leaving_.reset();
    if (visit.phase < phases_.head() && swaps(visit)) {
      add_swaps(visit, Action::kSwapOut);
      leaving_ = visit;
    }
  }

  void swap_in_ahead_of(Visit visit) {
    const auto swap_in = [&](Visit due) {
      add_at(due, {Action::kReserve, Queue::kCompute, {}, {saved(due)}});
      add_swaps(due, Action::kSwapIn);
    };
    const auto needs_swap = [&](Visit due) {
      return due.phase > phases_.head() && due.phase < phase_count_ && swaps(due);
    };
    if (needs_swap(visit) && !next_is_arriving_) swap_in(visit);
    const Visit next = visit.micro_batch + 1 < std::ssize(micro_tokens_)
                           ? Visit{visit.phase, visit.micro_batch + 1}
                           : Visit{visit.phase + 1, 0};
    // With one micro-batch, the last block's entries are still leaving when the head runs.
    next_is_arriving_ = needs_swap(next) && !leaving_;
    if (next_is_arriving_) swap_in(next);
  }

  // Gradients

  void retire(int unit, int phase) {
    const Lease* weights = workspace_.find(Holds::kWeights, unit, phase);
    if (weights != nullptr && weights->last_use == phase) release(weights->place);
    const Lease* gradient = workspace_.find(Holds::kGradient, unit, phase);
    if (!kind_.training || gradient == nullptr || gradient->last_use != phase) return;

    const Place reduced = reduce(gradient->place);
    const Lease* rounded = workspace_.find(Holds::kRounded, unit, phase);
    const Place finished = sum_up(reduced, rounded != nullptr ? rounded->place : reduced);
    if (kind_.last && plan_.overlap == Overlap::kBackward) {
      add(update_of(model_, plan_, unit, finished));
    }
    if (!plan_.sums_in_place(unit)) release(gradient->place);
    if (rounded != nullptr) release(rounded->place);
  }

  void release(const Place& place) {
    add({Action::kRelease, Queue::kAccumulate, {}, {place}, place.unit});
  }

  const Workspace& workspace_;
  Phases phases_;
  std::span<const int64_t> micro_tokens_;
  const ActivationPlan* activations_;  // null unless it trains
  int phase_count_;

  std::optional<Visit> leaving_;
  bool next_is_arriving_ = false;
};

}  // namespace

std::string Operation::label(const ModelLayout& model) const {
  if (block >= 0) return str(name_of(action), " ", model.blocks[block].name, " #", micro_batch);
  return unit >= 0 ? str(name_of(action), " ", model.units[unit].name) : str(name_of(action));
}

Schedules::Schedules(const ModelLayout& model, const Plan& plan, int rank)
    : model_(model), plan_(plan), workspace_(model, plan), rank_(rank) {
  Operation all_norms;
  Operation all_weights;
  for (const int unit : model.trained_units()) {
    if (plan.overlap != Overlap::kBackward) {
      finish.push_back(
          update_of(model, plan, unit, shard_place(model, plan, Space::kGradients, unit)));
    }
    all_norms.reads.push_back(squared_norm_place(Tier::kHost, unit));
    all_weights.reads.push_back(shard_place(model, plan, Space::kWeights, unit));
  }
  finish.push_back(all_norms);
  drain.push_back(all_weights);
}

Schedule Schedules::sweep(SweepKind kind, std::span<const int64_t> micro_tokens) const {
  return SweepBuilder(model_, plan_, workspace_, rank_, kind, micro_tokens).build();
}

Schedule Schedules::begin_acquiring(const Place& whole, bool shadow) const {
  UnitTraffic traffic(model_, plan_, rank_, {.shadow = shadow});
  traffic.add({Action::kReserve, Queue::kCompute, {}, {whole}, whole.unit});
  traffic.begin_acquiring(whole);
  return traffic.take();
}

Schedule Schedules::finish_acquiring(const Place& whole) const {
  UnitTraffic traffic(model_, plan_, rank_, {});
  traffic.finish_acquiring(whole);
  traffic.add({Action::kForward, Queue::kCompute, {whole}, {}, whole.unit});
  return traffic.take();
}

// Any one may be the step's last, so each takes the squared norm anew.
Schedule Schedules::hand_in(const Place& gradient, bool is_first) const {
  const int unit = gradient.unit;
  UnitTraffic traffic(model_, plan_, rank_, {.first = is_first});
  traffic.add({Action::kBackward, Queue::kCompute, {}, {gradient}, unit});
  traffic.clear_squared_norm(unit);
  const Place reduced = traffic.reduce(gradient);
  traffic.sum_up(reduced, reduced);
  return traffic.take();
}

Schedule Schedules::hand_in_nothing(int unit) const {
  UnitTraffic traffic(model_, plan_, rank_, {});
  traffic.clear_squared_norm(unit);
  traffic.store_squared_norm(unit);
  return traffic.take();
}

}  // namespace sluice::plan
