#include "src/plan/hazards.h"

#include <gtest/gtest.h>

#include "tests/plan/cases.h"

namespace sluice::plan {
namespace {

// Which operations are certain to be done when another starts.
class Precedence {
 public:
  // As the executor would run `run`: with the waits that Hazards gives, and streams in order.
  explicit Precedence(const Schedule& run)
      : before_(run.size(), std::vector<uint64_t>((run.size() / 64) + 1)) {
    Hazards<size_t> hazards;
    std::map<Queue, size_t> last_on;
    for (size_t index = 0; index < run.size(); ++index) {
      const Queue queue = run[index].queue;
      for (const auto& wait : hazards.waits_of(run[index])) add(wait.mark, index);
      hazards.note(run[index], index);
      if (queue == Queue::kUpdateLanes || queue == Queue::kTransferLanes) continue;
      if (last_on.contains(queue)) add(last_on[queue], index);
      last_on[queue] = index;
    }
  }

  bool holds(size_t earlier, size_t later) const {
    return (before_[later][earlier / 64] >> (earlier % 64) & 1U) != 0;
  }

 private:
  void add(size_t earlier, size_t later) {
    for (size_t word = 0; word <= earlier / 64; ++word) {
      before_[later][word] |= before_[earlier][word];
    }
    before_[later][earlier / 64] |= uint64_t{1} << (earlier % 64);
  }

  std::vector<std::vector<uint64_t>> before_;
};

// Tries every pair of accesses, and forgets none.
void expect_conflicts_ordered(const ModelLayout& model, const Schedule& run) {
  struct Access {
    size_t operation;
    int64_t begin;
    int64_t end;
    bool writes;
  };
  const Precedence precedence(run);
  std::map<std::pair<Space, int>, std::vector<Access>> history;
  const auto touch = [&](size_t index, const Place& place, bool writes) {
    const Access now{index, place.offset, place.end(), writes};
    std::vector<Access>& accesses = history[{place.space, place.id}];
    for (const Access& old : accesses) {
      const bool conflicts = (writes || old.writes) && old.begin < now.end && now.begin < old.end;
      if (conflicts && old.operation != index && !precedence.holds(old.operation, index)) {
        throw Error(run[index].label(model), " may start during ", run[old.operation].label(model));
      }
    }
    accesses.push_back(now);
  };
  for (size_t index = 0; index < run.size(); ++index) {
    for (const Place& place : run[index].reads) touch(index, place, false);
    for (const Place& place : run[index].writes) touch(index, place, true);
  }
}

TEST(HazardsTest, OrderEveryConflictAcrossStepsAndAnEvaluation) {
  for_all_seeds(200, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    Schedule run = run_of(dice, model, plan, dice.between(0, plan.mesh.shards - 1));
    expect_conflicts_ordered(model, run);
    // Outside test mode the executor leaves these out, so no order may depend on them.
    std::erase_if(run, [](const Operation& it) { return it.action == Action::kRelease; });
    expect_conflicts_ordered(model, run);
  });
}

TEST(HazardsTest, LetAForwardStartWhileLaterUnitsAreUpdated) {
  for_all_seeds(50, [](Dice& dice) {
    ModelLayout model = random_model(dice);
    model.units[model.blocks.back().units[0]].format.state = StateFormat::kFp32;
    Plan plan = random_plan(dice, model);
    if (model.blocks.size() < 4) return;  // the head's weights are prefetched from the start
    plan.overlap = Overlap::kForward;
    const Schedule step = step_of(plan, Schedules(model, plan, 0), Sweeps(plan.split.sweeps, {1}));
    Schedule run = step;
    run.insert(run.end(), step.begin(), step.end());
    const auto find = [&](size_t from, Action action, int unit) {
      while (run.at(from).action != action || run[from].unit != unit) ++from;
      return from;
    };
    const size_t update = find(0, Action::kUpdate, model.blocks.back().units[0]);
    EXPECT_FALSE(Precedence(run).holds(update, find(update, Action::kForward, -1)));
  });
}

TEST(HazardsTest, RememberNoMoreAsStepsRepeat) {
  for_all_seeds(100, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    const Schedule step =
        step_of(plan, Schedules(model, plan, 0), random_sweeps(dice, plan, plan.split.sweeps));
    const auto remembered_after = [&](int steps) {
      Hazards<int> hazards;
      while (steps-- > 0) {
        for (const Operation& operation : step) {
          if (operation.action != Action::kRelease) hazards.note(operation, 0);
        }
      }
      return hazards.take_all().size();
    };
    EXPECT_EQ(remembered_after(4), remembered_after(2));
  });
}

TEST(HazardsTest, ForgetSlotsWhoseEndsKeepMoving) {
  Hazards<int> hazards;
  for (int64_t seam = 1; seam < 1000; ++seam) {
    for (const Place& slot :
         {Place{Space::kHostSwap, 0, 0, seam}, Place{Space::kHostSwap, 0, seam, 1000 - seam}}) {
      hazards.note({Action::kSwapOut, Queue::kToHost, {}, {slot}}, 0);
    }
  }
  EXPECT_EQ(hazards.take_all().size(), 2);
}

}  // namespace
}  // namespace sluice::plan
