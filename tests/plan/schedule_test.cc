#include "src/plan/schedule.h"

#include <map>
#include <tuple>

#include <gtest/gtest.h>

#include "src/plan/memory.h"
#include "tests/plan/cases.h"
#include "tests/plan/interpreter.h"

namespace sluice::plan {
namespace {

// The action, the unit, the type and the bytes of the whole buffer.
using Collective = std::tuple<Action, int, DType, int64_t>;

std::vector<Collective> collectives_of(const Schedule& schedule) {
  std::vector<Collective> all;
  for (const Operation& it : schedule) {
    const bool is_among_shards =
        it.action == Action::kGather || it.action == Action::kReduceScatter;
    if (!is_among_shards && it.action != Action::kAllReduce) continue;
    EXPECT_EQ(it.queue, is_among_shards ? Queue::kCollective : Queue::kReplicas);
    const Place& whole = it.action == Action::kReduceScatter ? it.reads[0] : it.writes[0];
    all.emplace_back(it.action, it.unit, whole.dtype, whole.end() - whole.offset);
  }
  return all;
}

bool can_reach(Queue queue, Action action, Tier tier) {
  if (action == Action::kAwait || !is_in_order(queue) || tier == Tier::kDevice) return true;
  const bool copies = queue == Queue::kToDevice || queue == Queue::kToHost;
  return tier == Tier::kHost && (copies || action == Action::kStore);
}

TEST(ScheduleTest, GivesEveryReadWhatTrainingNeeds) {
  for_all_seeds(300, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    const int rank = dice.between(0, plan.mesh.shards - 1);
    const Schedules schedules(model, plan, rank);
    Interpreter interpreter(model, plan, rank);
    for (int step = 0; step < 3; ++step) {
      const Sweeps sweeps = random_sweeps(dice, plan, dice.between(1, plan.split.sweeps));
      interpreter.step(schedules, sweeps);
      if (step == 1)
        interpreter.evaluate(schedules.sweep({.training = false}, sweeps[0]), sweeps[0]);
    }
  });
}

TEST(ScheduleTest, HasTheSameCollectivesInTheSameOrderOnEveryRank) {
  for_all_seeds(100, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    const std::vector<Collective> first = collectives_of(run_of(dice, model, plan, 0));
    EXPECT_EQ(first.empty(), plan.mesh.ranks() == 1);
    for (int rank = 1; rank < plan.mesh.shards; ++rank) {
      EXPECT_EQ(collectives_of(run_of(dice, model, plan, rank)), first);
    }
  });
}

TEST(ScheduleTest, CommunicatesNoMoreInALongerSweep) {
  for_all_seeds(100, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    Plan plan = random_plan(dice, model);
    const auto with_sweep = [&](int micro_batches) {
      plan.activations.back().size = {micro_batches, 1, micro_batches};
      return collectives_of(
          Schedules(model, plan, 0).sweep({}, std::vector<int64_t>(micro_batches, 1)));
    };
    EXPECT_EQ(with_sweep(dice.between(2, 9)), with_sweep(1));
  });
}

TEST(ScheduleTest, TouchesOnlyAllocatedPlacesThatItsQueueCanReach) {
  for_all_seeds(200, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    std::map<std::pair<Space, int>, Allocation> allocations;
    for (const Allocation& it : list_allocations(model, plan)) {
      ASSERT_TRUE(allocations.emplace(std::pair{it.place.space, it.place.id}, it).second);
    }
    const auto is_valid = [&](const Operation& operation, const Place& place) {
      if (place.space == Space::kSaved || place.elements == 0) return true;
      const auto& [whole, tier] = allocations.at({place.space, place.id});
      const int64_t alignment = tier == Tier::kNvme ? kPageBytes : size_of(place.dtype);
      return place.offset >= 0 && place.end() <= whole.end() && place.offset % alignment == 0 &&
             can_reach(operation.queue, operation.action, tier);
    };
    for (const Operation& it : run_of(dice, model, plan, plan.mesh.shards - 1)) {
      for (const Place& place : it.reads) ASSERT_TRUE(is_valid(it, place)) << it.label(model);
      for (const Place& place : it.writes) ASSERT_TRUE(is_valid(it, place)) << it.label(model);
    }
  });
}

}  // namespace
}  // namespace sluice::plan
