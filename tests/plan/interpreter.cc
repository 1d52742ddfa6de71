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

void Interpreter::step(const Schedule& schedule) {
  training_ = true;
  run(schedule);
  require(losses_ == plan_.split.sweeps() * plan_.split.sweep, "a micro-batch was left out");
  for (const int unit : model_.trained_units()) {
    require(load(squared_norm_place(Tier::kHost, unit)) == own(Kind::kSquaredNorms, unit, 1),
            "the norm lacks a unit");
    require(load(shard_place(model_, plan_, Space::kWeights, unit)).step == step_ + 1,
            "a unit was not updated");
  }
  ++step_;
}

void Interpreter::evaluate(const Schedule& schedule) {
  training_ = false;
  run(schedule);
  require(losses_ == plan_.split.sweep, "a micro-batch was left out");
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
      require(reads.at(0).dtype == writes.at(0).dtype && reads[0].elements == writes[0].elements,
              "an unequal copy");
      return store(writes[0], load(reads[0]));
    case Action::kGather:
      require(load(reads.at(0)) == own(Kind::kWeights, unit), "not this rank's current shard");
      return store_whole(writes.at(0), own(Kind::kWeights, unit));
    case Action::kReduceScatter:
      expect_whole(reads.at(0), own(Kind::kLocalGradient, unit, terms_of_a_sweep(unit)));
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
    case Action::kAwait:
      for (const Place& place : reads) load(place);
  }
}

void Interpreter::clear(const Operation& operation) {
  const Place& place = operation.writes.at(0);
  if (place.space != Space::kSquaredNorms) {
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
    if (std::ranges::count(plan_.saved[operation.block], StashPolicy::kRecompute) > 0) {
      saved.missing = {StashPolicy::kRecompute};
    }
  }
}

void Interpreter::move_saved(const Operation& operation) {
  SavedActivations& saved = saved_.at({operation.block, operation.micro_batch});
  if (operation.action == Action::kDrop) {
    for (const StashPolicy policy : plan_.saved[operation.block]) {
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
  const std::tuple slot{place.space, place.id, place.offset};
  require(place.id == operation.block, "another block's slot");
  if (out) {
    require(slots_.emplace(slot, operation.micro_batch).second, "its slot is taken");
    saved.copied.insert(policy);
  } else {
    require(slots_.at(slot) == operation.micro_batch, "another micro-batch's slot");
    slots_.erase(slot);
    saved.missing.erase(policy);
  }
}

void Interpreter::accumulate(const Operation& operation) {
  const int unit = operation.unit;
  const Place& sum = operation.writes.at(0);
  const auto sweeps_in = [&](const Place& place) {
    const Value value = load_gradient(place);
    require(value == own(Kind::kSum, unit, value.terms), "not a sum of this step's sweeps");
    return value.terms;
  };
  const int sweeps = sweeps_in(operation.reads.at(0)) + (operation.add ? sweeps_in(sum) : 0);
  require(!operation.add || sum.dtype == DType::kFp32, "a growing sum is rounded");
  store(sum, own(Kind::kSum, unit, sweeps));
  if (operation.writes.size() == 1) return;
  require(sweeps == plan_.split.sweeps(), "the squared norm of an unfinished sum");
  require(sum.dtype == plan_.gradient_type(model_),
          "the squared norm of a sum before its rounding");
  require(load(operation.writes[1]) == own(Kind::kSquaredNorms, unit), "its cell is not zero");
  store(operation.writes[1], own(Kind::kSquaredNorms, unit, 1));
}

void Interpreter::update(const Operation& operation) {
  const int unit = operation.unit;
  require(load(operation.reads.at(0)) == own(Kind::kSum, unit, plan_.split.sweeps()) &&
              operation.reads[0].dtype == plan_.gradient_type(model_),
          "not the finished gradient");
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

int Interpreter::terms_of_a_sweep(int unit) const {
  int64_t uses = 0;
  for (const BlockLayout& block : model_.blocks) uses += std::ranges::count(block.units, unit);
  return narrow<int>(uses * plan_.split.sweep);
}

Interpreter::Value Interpreter::load(const Place& place) {
  const std::map<int64_t, Stored>& values = memory_[{place.space, place.id}];
  const auto found = values.find(place.offset);
  require(found != values.end() && found->second.end == place.end(),
          "it reads what was never written, or has been overwritten or released");
  return found->second.value;
}

// A lone rank's gradient of whole sweeps needs no reduction.
Interpreter::Value Interpreter::load_gradient(const Place& place) {
  const Value value = load(place);
  const int sweeps = value.terms / terms_of_a_sweep(place.unit);
  const Value whole = own(Kind::kLocalGradient, place.unit, sweeps * terms_of_a_sweep(place.unit));
  return plan_.ranks == 1 && value == whole ? own(Kind::kSum, place.unit, sweeps) : value;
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
  for (value.slice = 0; value.slice < plan_.ranks; ++value.slice) {
    require(load(slice_of(place, value.slice)) == value, "a slice is stale, partial or another's");
  }
}

void Interpreter::store_whole(const Place& place, Value value) {
  for (value.slice = 0; value.slice < plan_.ranks; ++value.slice) {
    store(slice_of(place, value.slice), value);
  }
}

Place Interpreter::slice_of(const Place& whole, int slice) const {
  const int64_t shard = model_.units.at(whole.unit).shard_elements(plan_.ranks);
  require(whole.elements == shard * plan_.ranks, "not a whole unit");
  return whole.slice(slice * shard, shard);
}

}  // namespace sluice::plan
