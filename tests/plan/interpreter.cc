#include "tests/plan/interpreter.h"

#include <algorithm>

#include "src/plan/memory.h"

namespace sluice::plan {
namespace {

constexpr std::span kStateSpaces = std::span(kUpdatedSpaces).subspan<1>();

void require(bool holds, const char* complaint) {
  if (!holds) throw Error(complaint);
}

std::vector<int> units_of(const std::vector<Place>& places) {
  std::vector<int> units;
  for (const Place& place : places) {
    if (place.space != Space::kSaved) units.push_back(place.unit);
  }
  return units;
}

}  // namespace

Interpreter::Interpreter(const ModelLayout& model, const Plan& plan, int rank)
    : model_(model), plan_(plan), rank_(rank), next_phase_(plan.split.sweep) {
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    store(shard_place(model, plan, Space::kWeights, unit), own(Kind::kWeights, unit));
    for (const Space space : kStateSpaces) {
      store(shard_place(model, plan, space, unit), own(Kind::kState, unit));
    }
  }
}

void Interpreter::step(const Schedules& schedules, const Sweeps& sweeps) {
  training_ = true;
  sweeps_ = sweeps;
  for (sweep_ = 0; sweep_ < std::ssize(sweeps); ++sweep_) {
    run(schedules.sweep({.first = sweep_ == 0, .last = sweep_ + 1 == std::ssize(sweeps)},
                        sweeps[sweep_]));
    require(losses_ == std::ssize(sweeps[sweep_]), "a micro-batch was left out");
  }
  run(schedules.finish);
  for (const int unit : model_.trained_units()) {
    require(load(squared_norm_place(Tier::kHost, unit)) == own(Kind::kSquaredNorms, unit, 1),
            "the norm lacks a unit");
    require(load(shard_place(model_, plan_, Space::kWeights, unit)).step == step_ + 1,
            "a unit was not updated");
  }
  ++step_;
}

void Interpreter::evaluate(const Schedule& schedule, const std::vector<int64_t>& micro_tokens) {
  training_ = false;
  run(schedule);
  require(losses_ == std::ssize(micro_tokens), "a micro-batch was left out");
}

void Interpreter::run(const Schedule& schedule) {
  losses_ = 0;
  for (const Operation& operation : schedule) {
    try {
      run(operation);
    } catch (const std::exception& error) {
      throw Error(operation.label(model_), " in step ", step_, ": ", error.what());
    }
  }
  require(saved_.empty() && std::ranges::max(next_phase_) == 0, "a sweep was not finished");
}

void Interpreter::run(const Operation& operation) {
  const auto& [action, queue, reads, writes, unit, block, micro_batch, add, sites] = operation;
  switch (action) {
    case Action::kFetch:
    case Action::kStore:
      return copy(operation);
    case Action::kAllReduce:
      return all_reduce(operation);
    case Action::kGather:
      require(load(reads.at(0)) == own(Kind::kWeights, unit), "not this rank's current shard");
      return store_whole(writes.at(0), own(Kind::kWeights, unit));
    case Action::kReduceScatter:
      expect_whole(reads.at(0), own(Kind::kLocalGradient, unit, terms_in(sweep_, sweep_, unit)));
      erase(reads[0]);
      return store(writes.at(0), own(Kind::kSum, unit, 1));
    case Action::kClear:
      return clear(operation);
    case Action::kForward:
    case Action::kLoss:
    case Action::kRecompute:
    case Action::kBackward:
      return compute(operation);
    case Action::kSwapOut:
    case Action::kDrop:
    case Action::kReserve:
    case Action::kSwapIn:
      return move_saved(operation);
    case Action::kAccumulate:
      return accumulate(operation);
    case Action::kUpdate:
      return update(operation);
    case Action::kRelease:
      return erase(writes.at(0));
    case Action::kSnapshot:
    case Action::kAwait:
      for (const Place& place : reads) load(place);
  }
}

void Interpreter::copy(const Operation& operation) {
  const Place& from = operation.reads.at(0);
  const Place& to = operation.writes.at(0);
  require(from.dtype == to.dtype && from.elements == to.elements, "an unequal copy");
  if (from.space != Space::kGradients || plan_.keeps_running_sum()) return store(to, load(from));
  const Value sum = load_gradient(from, sweep_ - 1);
  require(sum == own(Kind::kSum, from.unit, sweep_), "not the sum of the earlier sweeps");
  resumed_[from.unit] = sum.terms;
  store(to, own(Kind::kLocalGradient, from.unit));
}

void Interpreter::all_reduce(const Operation& operation) {
  Value sum = load_gradient(operation.writes.at(0), sweep_);
  sum.terms += std::exchange(resumed_[operation.unit], 0);
  require(sum == own(Kind::kSum, operation.unit, narrow<int>(sweeps_.size())),
          "not the sum of all sweeps");
  require(all_reduced_.insert(operation.unit).second, "it crosses to the replicas twice");
  store(operation.writes[0], sum);
}

void Interpreter::clear(const Operation& operation) {
  const Place& place = operation.writes.at(0);
  if (place.space != Space::kSquaredNorms) {
    resumed_.erase(operation.unit);
    return store_whole(place, own(Kind::kLocalGradient, operation.unit));
  }
  for (int unit = 0; unit < place.elements; ++unit) {
    store(place.slice(unit, 1), own(Kind::kSquaredNorms, unit));
  }
}

void Interpreter::compute(const Operation& operation) {
  const BlockLayout& block = model_.blocks.at(operation.block);
  if (operation.action != Action::kBackward || block.backward_reads_weights) {
    require(units_of(operation.reads) == block.units, "not the block's weights");
  }
  for (const Place& place : operation.reads) expect_whole(place, own(Kind::kWeights, place.unit));

  if (operation.action == Action::kRecompute) {
    std::set<StashPolicy>& missing = saved_.at({operation.block, operation.micro_batch}).missing;
    require(missing == std::set{StashPolicy::kRecompute}, "it lacks inputs, or has nothing to do");
    return missing.clear();
  }
  advance(operation);
  if (!training_ || operation.action == Action::kForward) return;
  std::vector<int> trained = block.units;
  std::erase_if(trained, [&](int unit) { return model_.units[unit].frozen(); });
  require(units_of(operation.writes) == trained, "not the block's gradients");
  for (const Place& place : operation.writes) {
    if (place.space == Space::kSaved) continue;
    const int terms = load(slice_of(place, 0)).terms;
    expect_whole(place, own(Kind::kLocalGradient, place.unit, terms));
    store_whole(place, own(Kind::kLocalGradient, place.unit, terms + 1));
  }
}

// Takes a micro-batch through one block, up to the head and down again.
void Interpreter::advance(const Operation& operation) {
  const int head = narrow<int>(model_.blocks.size()) - 1;
  const Action action = operation.action;
  int& phase = next_phase_.at(operation.micro_batch);
  require(phase == (action == Action::kBackward ? (2 * head) - operation.block : operation.block) &&
              (action == Action::kLoss) == (phase == head),
          "out of turn");
  phase = (phase + 1) % (training_ ? (2 * head) + 1 : head + 1);

  const std::pair key{operation.block, operation.micro_batch};
  if (action == Action::kLoss) {
    ++losses_;
  } else if (action == Action::kBackward) {
    require(saved_.at(key).missing.empty(), "part of its saved activations is missing");
    saved_.erase(key);
  } else if (training_) {
    SavedActivations& saved = saved_[key];
    if (std::ranges::count(policies_of(operation.block), StashPolicy::kRecompute) > 0) {
      saved.missing = {StashPolicy::kRecompute};
    }
  }
}

void Interpreter::move_saved(const Operation& operation) {
  SavedActivations& saved = saved_.at({operation.block, operation.micro_batch});
  if (operation.action == Action::kDrop) {
    for (const StashPolicy policy : policies_of(operation.block)) {
      if (policy < StashPolicy::kHost) continue;
      require(saved.copied.contains(policy), "it drops what has no copy");
      saved.missing.insert(policy);
    }
    return require(std::exchange(saved.has_room, false), "it was dropped already");
  }
  if (operation.action == Action::kReserve) {
    return require(!std::exchange(saved.has_room, true), "it was never dropped");
  }
  require(saved.has_room, "its tensors do not exist");
  const bool out = operation.action == Action::kSwapOut;
  const Place& place = (out ? operation.writes : operation.reads).at(0);
  const auto policy = place.space == Space::kHostSwap ? StashPolicy::kHost : StashPolicy::kNvme;
  const std::tuple slot{place.space, place.id, operation.micro_batch};
  require(place.id == operation.block, "another block's slot");
  if (out) {
    int64_t needed = 0;
    for (size_t entry = 0; entry < policies_of(place.id).size(); ++entry) {
      if (policies_of(place.id)[entry] != policy) continue;
      needed += footprint(model_.blocks[place.id].saved[entry].bytes_per_token *
                          sweeps_[sweep_][operation.micro_batch]);
    }
    require(needed <= place.elements, "its slot is too small");
    for (const auto& [key, other] : slots_) {
      require(other.space != place.space || other.id != place.id || other.end() <= place.offset ||
                  place.end() <= other.offset,
              "its slot is taken");
    }
    slots_.emplace(slot, place);
    saved.copied.insert(policy);
  } else {
    require(slots_.at(slot).offset == place.offset && slots_.at(slot).end() == place.end(),
            "another micro-batch's slot");
    slots_.erase(slot);
    saved.missing.erase(policy);
  }
}

void Interpreter::accumulate(const Operation& operation) {
  const int unit = operation.unit;
  const Place& sum = operation.writes.at(0);
  const auto sweeps_in = [&](const Place& place, int last) {
    const Value value = load_gradient(place, last);
    require(value == own(Kind::kSum, unit, value.terms), "not a sum of this step's sweeps");
    return value.terms;
  };
  const int sweeps =
      sweeps_in(operation.reads.at(0), sweep_) + (operation.add ? sweeps_in(sum, sweep_ - 1) : 0);
  require(!operation.add || sum.dtype == DType::kFp32, "a growing sum is rounded");
  store(sum, own(Kind::kSum, unit, sweeps));
  if (operation.writes.size() == 1) return;
  require(sweeps == narrow<int>(sweeps_.size()), "the squared norm of an unfinished sum");
  require(sum.dtype == plan_.gradient_type(model_),
          "the squared norm of a sum before its rounding");
  require(load(operation.writes[1]) == own(Kind::kSquaredNorms, unit), "its cell is not zero");
  store(operation.writes[1], own(Kind::kSquaredNorms, unit, 1));
}

void Interpreter::update(const Operation& operation) {
  const int unit = operation.unit;
  require(load(operation.reads.at(0)) == own(Kind::kSum, unit, narrow<int>(sweeps_.size())) &&
              operation.reads[0].dtype == plan_.gradient_type(model_),
          "not the finished gradient");
  require((all_reduced_.erase(unit) > 0) == (plan_.mesh.replicas > 1),
          "it lacks the replicas' part");
  require(load(operation.reads.at(1)) == own(Kind::kSquaredNorms, unit, 1), "not its squared norm");
  require(operation.writes.size() == 1 + kStateSpaces.size(), "not all of the state");
  for (const Place& place : operation.writes) {
    if (place.elements == 0) continue;
    Value value = own(place.space == Space::kWeights ? Kind::kWeights : Kind::kState, unit);
    require(load(place) == value, "not the current state");
    ++value.step;
    store(place, value);
  }
}

int Interpreter::terms_in(int first, int last, int unit) const {
  int64_t terms = 0;
  for (const BlockLayout& block : model_.blocks) {
    for (int sweep = first; sweep <= last; ++sweep)
      terms += std::ranges::count(block.units, unit) * std::ssize(sweeps_[sweep]);
  }
  return narrow<int>(terms);
}

const std::vector<StashPolicy>& Interpreter::policies_of(int block) const {
  return plan_.activations_for(sweeps_[sweep_]).saved[block];
}

Interpreter::Value Interpreter::load(const Place& place) {
  const std::map<int64_t, Stored>& values = memory_[{place.space, place.id}];
  const auto found = values.find(place.offset);
  require(found != values.end() && found->second.end == place.end(),
          "it reads what was never written, or has been overwritten or released");
  return found->second.value;
}

// A lone rank's gradient of whole sweeps needs no reduction.
Interpreter::Value Interpreter::load_gradient(const Place& place, int last) {
  const Value value = load(place);
  const int first = plan_.keeps_running_sum() ? 0 : last;
  const bool is_whole = plan_.mesh.shards == 1 && value == own(Kind::kLocalGradient, place.unit,
                                                               terms_in(first, last, place.unit));
  return is_whole ? own(Kind::kSum, place.unit, last + 1 - first) : value;
}

void Interpreter::store(const Place& place, const Value& value) {
  erase(place);
  memory_[{place.space, place.id}][place.offset] = {place.end(), value};
}

void Interpreter::erase(const Place& place) {
  std::erase_if(memory_[{place.space, place.id}], [&](const auto& it) {
    return it.first < place.end() && place.offset < it.second.end;
  });
}

void Interpreter::expect_whole(const Place& place, Value value) {
  for (value.slice = 0; value.slice < plan_.mesh.shards; ++value.slice) {
    require(load(slice_of(place, value.slice)) == value, "a slice is stale, partial or another's");
  }
}

void Interpreter::store_whole(const Place& place, Value value) {
  for (value.slice = 0; value.slice < plan_.mesh.shards; ++value.slice) {
    store(slice_of(place, value.slice), value);
  }
}

Place Interpreter::slice_of(const Place& whole, int slice) const {
  const int64_t shard = model_.units.at(whole.unit).shard_elements(plan_.mesh.shards);
  require(whole.elements == shard * plan_.mesh.shards, "not a whole unit");
  return whole.slice(slice * shard, shard);
}

}  // namespace sluice::plan
