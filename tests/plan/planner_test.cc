#include "src/plan/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <string>

#include <gtest/gtest.h>

#include "tests/plan/cases.h"

namespace sluice::plan {
namespace {

struct Problem {
  explicit Problem(Dice& dice)
      : model(random_model(dice)),
        machine(random_machine(dice, model)),
        request(random_request(dice)) {
    if (dice.one_in(2)) return;
    rows.emplace(dice, model, ceil_div(request.global_batch, machine.ranks));
    request.data = rows->sizes;
  }

  // With a reference model, and completions to generate.
  Problem with_rollouts(Dice& dice) const {
    Problem more = *this;
    more.model.shadow = dice.pick({ShadowWeights::kFixed, ShadowWeights::kMixed});
    for (BlockLayout& block : more.model.blocks)
      block.cached_bytes_per_token = block.output_bytes_per_token;
    more.request.generation = {request.global_batch, dice.maybe<int64_t>(dice.between(1, 40)),
                               dice.one_in(2)};
    return more;
  }

  std::optional<Plan> solve() const {
    try {
      return make_plan(model, machine, request);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  std::string refusal() const {
    try {
      make_plan(model, machine, request);
      return "";
    } catch (const InputError& error) {
      return error.what();
    }
  }

  Problem with_mesh_of(const Plan& plan) const {
    Problem fixed = *this;
    fixed.request.shard_ranks = plan.mesh.shards;
    return fixed;
  }

  Problem with_split_of(const Plan& plan) const {
    Problem fixed = with_mesh_of(plan);
    fixed.request.micro_batch = plan.split.micro_batch;
    fixed.request.micro_tokens = plan.split.micro_tokens;
    fixed.request.sweep = plan.split.sweep;
    return fixed;
  }

  // After a user has done what one line of a refusal says.
  Problem with_remedy(const std::string& line) const {
    Problem changed = *this;
    const auto says = [&](const char* text) { return line.find(text) != std::string::npos; };
    const auto number = [&] { return std::stoll(line.substr(line.find_first_of("123456789"))); };
    TierBytes& budgets = changed.machine.budgets;
    if (says("at auto")) {
      changed.request = {.global_batch = request.global_batch,
                         .overlap = request.overlap,
                         .generation = {request.generation.sequences},
                         .data = request.data};
    } else if (says("device_budget")) {
      budgets[Tier::kDevice] = number() * kMiB;
    } else if (says("host_budget")) {
      budgets[Tier::kHost] = number() * kMiB / machine.ranks_per_node;
    } else if (says("nvme_paths")) {
      budgets[Tier::kNvme] = number() * kGiB / machine.ranks_per_node;
    } else {
      changed.machine.ranks = narrow<int>(number());
    }
    return changed;
  }

  ModelLayout model;
  Machine machine;
  PlanRequest request;
  std::optional<Rows> rows;  // else they are full
};

bool is_resident(const Plan& plan) {
  const auto on_device = [](const Placement& it) {
    return std::max({it.weights, it.gradients, it.optimizer}) == Tier::kDevice;
  };
  const auto all_kept = [](const std::vector<StashPolicy>& block) {
    return std::ranges::count(block, StashPolicy::kKeep) == std::ssize(block);
  };
  return std::ranges::all_of(plan.units, on_device) &&
         std::ranges::all_of(plan.activations.front().saved, all_kept);
}

void expect_as_requested(const Plan& plan, const Problem& problem) {
  const auto& [global_batch, micro_batch, sweep, overlap, memory, generation, micro_tokens, data,
               shard_ranks] = problem.request;
  EXPECT_EQ(plan.generation.sequences > 0, generation.sequences > 0);
  EXPECT_LE(plan.generation.sequences, generation.at_once.value_or(generation.sequences));
  const int64_t rows = ceil_div(global_batch, problem.machine.ranks);
  EXPECT_EQ(plan.data.most_rows, rows);
  EXPECT_EQ(plan.split.micro_batch,
            micro_batch ? std::optional(std::min(rows, *micro_batch)) : std::nullopt);
  EXPECT_LE(plan.split.micro_tokens, micro_tokens.value_or(INT64_MAX));
  EXPECT_EQ(plan.split.sweep, std::min(plan.split.micro_batches_in(plan.data.bounds.back()),
                                       sweep.value_or(plan.split.sweep)));
  EXPECT_EQ(plan.overlap, overlap);
  for (const Placement& unit : plan.units) {
    EXPECT_EQ(unit.weights, memory.weights.value_or(unit.weights));
  }
  for (const int trained : problem.model.trained_units()) {
    const Placement& unit = plan.units[trained];
    EXPECT_EQ(unit.gradients, memory.gradients.value_or(unit.gradients));
    EXPECT_EQ(unit.optimizer, memory.optimizer.value_or(unit.optimizer));
  }
  for (const auto& [size, saved] : plan.activations) {
    for (size_t block = 0; block < saved.size(); ++block) {
      for (size_t entry = 0; entry < saved[block].size(); ++entry) {
        EXPECT_TRUE(saved[block][entry] != StashPolicy::kRecompute ||
                    (problem.model.blocks[block].saved[entry].recomputable &&
                     memory.activations != StashPolicy::kKeep));
      }
    }
  }
}

void expect_room_for(const std::vector<int64_t>& rows, const Plan& plan) {
  Sweeps sweeps;
  auto next = rows.begin();
  for (const int64_t count : plan.split.cut(rows)) {
    if (sweeps.empty() || std::ssize(sweeps.back()) == plan.split.sweep) sweeps.emplace_back();
    sweeps.back().push_back(std::reduce(next, next + count));
    next += count;
  }
  EXPECT_LE(sweeps.size(), plan.split.sweeps);
  for (const std::vector<int64_t>& sweep : sweeps) plan.activations_for(sweep);  // or it throws
}

TEST(PlannerTest, KeepsToTheBudgetsAndTheRequest) {
  int offloaded = 0;
  for_all_seeds(1500, [&](Dice& dice) {
    Problem problem(dice);
    if (dice.one_in(3)) problem = problem.with_rollouts(dice);
    const std::optional<Plan> plan = problem.solve();
    if (!plan) return;
    const TierBytes bytes = predict_bytes(problem.model, *plan);
    for (const Tier tier : kTiers) EXPECT_LE(bytes[tier], problem.machine.budgets[tier]);
    EXPECT_LE(bytes[Tier::kDevice] + bytes[Tier::kHost],
              problem.machine.shared_memory.value_or(INT64_MAX));
    EXPECT_EQ(bytes[Tier::kHost] + plan->spare_host_bytes,
              problem.machine.room(Tier::kHost, bytes));
    expect_as_requested(*plan, problem);
    const Sweeps full{std::vector(plan->data.most_rows, problem.model.row_length())};
    for (const std::vector<int64_t>& rows : problem.rows ? problem.rows->steps : full)
      expect_room_for(rows, *plan);
    offloaded += is_resident(*plan) ? 0 : 1;
  });
  EXPECT_GT(offloaded, 0);
}

TEST(PlannerTest, OffloadsNothingWhenAllFitsToTheByte) {
  for_all_seeds(200, [](Dice& dice) {
    Problem problem(dice);
    problem.request.memory = {};
    problem.machine.shared_memory.reset();
    for (const Tier tier : kTiers) problem.machine.budgets[tier] = 4096 * kGiB;
    const Plan ample = problem.solve().value();
    EXPECT_TRUE(is_resident(ample));

    // The split may not depend on the overlap, so it cannot count on the memory that this saves.
    problem = ample.overlap == Overlap::kBackward ? problem.with_split_of(ample)
                                                  : problem.with_mesh_of(ample);
    problem.machine.budgets[Tier::kDevice] = predict_bytes(problem.model, ample)[Tier::kDevice];
    EXPECT_TRUE(is_resident(problem.solve().value()));
  });
}

// Thirty equal layers on one GPU, whose steps are short beside the host's update.
struct Stack {
  static constexpr int kLayers = 30;
  static constexpr int64_t kElements = 64 * kMiB;  // of a layer

  explicit Stack(const UnitFormat& format) {
    for (int block = 0; block < kLayers; ++block) {
      const int unit = model.add_unit(str(block), format);
      model.add_parameter(unit, {{str(block), {kElements}}});
      model.blocks.push_back({.name = str(block), .units = {unit}});
    }
    machine.rates = Rates::built_in(machine.device, machine.threads);
    machine.budgets[Tier::kHost] = 1024 * kGiB;
  }

  Plan plan_within(int64_t device_bytes) {
    machine.budgets[Tier::kDevice] = device_bytes;
    return make_plan(model, machine, {});
  }

  ModelLayout model{.precision = DType::kBf16, .sequence_length = 1};
  Machine machine{.device = DeviceKind::kCuda, .threads = 16};
};

TEST(PlannerTest, LeavesNoRoomUnusedThatWouldHoldALayersOptimizerState) {
  Stack stack({DType::kBf16});
  for (int64_t budget = 4 * kGiB; budget < 6 * kGiB; budget += 100 * kMiB) {
    const Plan plan = stack.plan_within(budget);
    EXPECT_LT(budget - predict_bytes(stack.model, plan)[Tier::kDevice],
              state_bytes(stack.model, plan, 0));
  }
}

TEST(PlannerTest, KeepsTheLinkBusyWithFrozenWeightsInTheRoomOfTwoLayers) {
  Stack stack({DType::kBf16, std::nullopt});
  const Plan plan = stack.plan_within(2 * kGiB);
  std::string tiers;
  for (const Placement& unit : plan.units) tiers += name_of(unit.weights)[0];
  ASSERT_GE(std::ranges::count(tiers, 'd'), Stack::kLayers / 3);
  EXPECT_EQ(tiers.find("dd", 1), std::string::npos) << tiers;
  EXPECT_EQ(tiers.find("hhhhh"), std::string::npos) << tiers;

  // Whatever computes, the next layer from the host has already set out.
  const Schedules schedules(stack.model, plan, 0);
  int fetched = -1;
  for (const Operation& it : schedules.sweep({.training = false}, std::vector<int64_t>{1})) {
    if (it.action == Action::kFetch) fetched = it.unit;
    const size_t next = tiers.find('h', it.block + 1);
    if (it.action != Action::kForward || next == std::string::npos) continue;
    EXPECT_EQ(fetched, next) << tiers;
  }
  EXPECT_EQ(Workspace(stack.model, plan).bytes, 2 * Stack::kElements * size_of(DType::kBf16));
}

TEST(PlannerTest, UnderHooksAMicroBatchFollowsTheRoomThatActivationsGet) {
  constexpr int64_t kHiddenBytes = 8 * kKiB;
  constexpr int64_t kLayerBytes = 20 * kHiddenBytes;  // that it saves for a token
  Stack stack({DType::kBf16});
  stack.model.has_hooks = true;
  for (BlockLayout& block : stack.model.blocks) block.output_bytes_per_token = kHiddenBytes;
  for (int64_t budget = 2 * kGiB; budget <= 24 * kGiB; budget += 256 * kMiB) {
    const Plan plan = stack.plan_within(budget);
    const int64_t layer = plan.split.micro_tokens * kLayerBytes;
    EXPECT_LE(4 * layer, plan.autograd.value().device_bytes) << budget;
    if (budget < 4 * kGiB) continue;  // the weights in use leave less than a third
    EXPECT_GT(8 * layer, budget / 3) << budget;
  }
}

TEST(PlannerTest, SplitsTheBatchAlikeOnAMeshAtAnyRatesAndThreads) {
  for_all_seeds(1500, [](Dice& dice) {
    Problem problem(dice);
    const std::optional<Plan> before = problem.solve();
    if (!before) return;
    problem.machine.threads = dice.between(1, 64);
    Rates& rates = problem.machine.rates;
    for (double* rate : {&rates.gemm_flops, &rates.device_bytes, &rates.link_bytes,
                         &rates.update_per_thread, &rates.disk_write_bytes}) {
      *rate *= std::exp2(dice.between(-8, 8));
    }
    EXPECT_EQ(problem.with_mesh_of(*before).solve().value().split, before->split);
  });
}

// Settings that leave no room for the usual split get a smaller one instead of a refusal.
TEST(PlannerTest, SplitsTheBatchAlikeWithAnyTiersAndOverlapThatHaveRoomForIt) {
  int compared = 0;
  for_all_seeds(200, [&](Dice& dice) {
    const Problem one(dice);
    const std::optional<Plan> first = one.solve();
    Problem other = one;
    other.request.memory = random_tiers(dice);
    other.request.overlap = random_request(dice).overlap;
    const std::optional<Plan> second = first ? other.solve() : std::nullopt;
    if (!second || !one.with_split_of(*second).solve() || !other.with_split_of(*first).solve()) {
      return;
    }
    EXPECT_EQ(first->mesh.shards, second->mesh.shards);
    EXPECT_EQ(first->split, second->split);
    ++compared;
  });
  EXPECT_GT(compared, 0);
}

TEST(PlannerTest, SwapOnTmpfsComesOutOfTheHostsMemory) {
  Machine machine{.device = DeviceKind::kCuda, .shared_memory = 100, .swap_in_memory = 0.5};
  TierBytes bytes;
  for (const Tier tier : kTiers) {
    machine.budgets[tier] = 1000;
    bytes[tier] = 60;
  }
  EXPECT_TRUE(machine.holds(bytes));
  bytes[Tier::kNvme] = 90;
  EXPECT_FALSE(machine.holds(bytes));
}

TEST(PlannerTest, RefusesWithTheShortfallAndRemediesThatFit) {
  int remedies = 0;
  for_all_seeds(100, [&](Dice& dice) {
    Problem problem(dice);
    if (dice.one_in(3)) problem = problem.with_rollouts(dice);
    std::istringstream lines(problem.refusal());
    std::string line;
    if (!std::getline(lines, line)) return;
    EXPECT_NE(line.find(" short."), std::string::npos) << line;
    for (; std::getline(lines, line); ++remedies) {
      EXPECT_EQ(problem.with_remedy(line).refusal(), "") << line;
    }
  });
  EXPECT_GT(remedies, 0);
}

}  // namespace
}  // namespace sluice::plan
