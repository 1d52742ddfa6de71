#pragma once

#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "src/plan/schedule.h"
#include "tests/plan/cases.h"

namespace sluice::plan {

// Runs one rank's schedules one operation at a time, on descriptions of values instead of numbers.
// Throws an Error as soon as an operation does not find what training needs it to find.
class Interpreter {
 public:
  Interpreter(const ModelLayout& model, const Plan& plan, int rank);

  void step(const Schedules& schedules, const Sweeps& sweeps);
  void evaluate(const Schedule& schedule, const std::vector<int64_t>& micro_tokens);

 private:
  enum class Kind : uint8_t {
    kWeights,
    kState,
    kLocalGradient,  // its terms are this rank's backward passes through the unit, in this sweep
    kSum,            // over all ranks; its terms are sweeps
    kSquaredNorms,   // one term, or none when zero
  };
  // One rank's slice of a unit, or its squared norm.
  struct Value {
    Kind kind;
    int unit;
    int slice;
    int step;
    int terms = 0;

    bool operator==(const Value&) const = default;
  };
  struct Stored {
    int64_t end;
    Value value;
  };
  // A block's saved activations for one micro-batch.
  struct SavedActivations {
    std::set<StashPolicy> missing;  // the entries with these policies are not on the device
    std::set<StashPolicy> copied;   // and those with these have been swapped out
    bool has_room = true;           // for the swapped ones
  };

  void run(const Schedule& schedule);
  void run(const Operation& operation);
  void copy(const Operation& operation);
  void all_reduce(const Operation& operation);
  void clear(const Operation& operation);
  void compute(const Operation& operation);
  void advance(const Operation& operation);
  void move_saved(const Operation& operation);
  void accumulate(const Operation& operation);
  void update(const Operation& operation);

  Value own(Kind kind, int unit, int terms = 0) const {
    return {kind, unit, rank_, model_.units.at(unit).frozen() ? 0 : step_, terms};
  }
  // Of a unit's local gradient, in the sweeps from `first` to `last`.
  int terms_in(int first, int last, int unit) const;
  const std::vector<StashPolicy>& policies_of(int block) const;
  Value load(const Place& place);
  Value load_gradient(const Place& place, int last);  // the last sweep that it should hold
  void store(const Place& place, const Value& value);
  void erase(const Place& place);
  // For a place that holds all of a unit.
  void expect_whole(const Place& place, Value value);
  void store_whole(const Place& place, Value value);
  Place slice_of(const Place& whole, int slice) const;

  const ModelLayout& model_;
  const Plan& plan_;
  int rank_;
  int step_ = 0;
  bool training_ = true;
  int losses_ = 0;
  Sweeps sweeps_;
  int sweep_ = 0;  // under way

  std::map<std::pair<Space, int>, std::map<int64_t, Stored>> memory_;
  std::map<std::pair<int, int>, SavedActivations> saved_;
  std::map<std::tuple<Space, int, int>, Place> slots_;  // by block and micro-batch
  std::map<int, int> resumed_;   // by unit: the sweeps whose sum its local gradient has begun with
  std::set<int> all_reduced_;    // the units, in this step
  std::vector<int> next_phase_;  // of each micro-batch
};

}  // namespace sluice::plan
