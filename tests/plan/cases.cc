#include "tests/plan/cases.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <string>

#include <gtest/gtest.h>

#include "src/plan/lanes.h"

namespace sluice::plan {
namespace {

Tier random_tier(Dice& dice) { return kTiers.at(dice.between(0, 2)); }

StashPolicy random_policy(Dice& dice) {
  return dice.pick(
      {StashPolicy::kKeep, StashPolicy::kRecompute, StashPolicy::kHost, StashPolicy::kNvme});
}

Overlap random_overlap(Dice& dice) {
  return dice.pick({Overlap::kNone, Overlap::kForward, Overlap::kBackward});
}

int add_unit(ModelLayout& model, const std::string& name, std::vector<int64_t> shape) {
  const int unit = model.add_unit(name, {model.precision});
  model.add_parameter(unit, {{name, std::move(shape)}});
  return unit;
}

void add_layer(Dice& dice, ModelLayout& model, int64_t hidden) {
  const std::string name = str("layer ", model.blocks.size() - 1);
  const int64_t rows = hidden * dice.between(1, 12);
  const int64_t token = hidden * size_of(model.precision);
  const auto flops = static_cast<double>(2 * rows * hidden);
  BlockLayout layer{.name = name,
                    .units = {add_unit(model, name, {rows, hidden})},
                    .saved = {{"input", token}},
                    .forward = {.flops = flops},
                    .output_bytes_per_token = token,
                    .scratch_bytes_per_token = token * dice.between(0, 4)};
  if (dice.one_in(5)) layer.units.push_back(add_unit(model, name + " extra", {hidden}));
  for (int left = dice.between(0, 3); left > 0; --left) {
    layer.saved.push_back({.name = str("entry ", left),
                           .bytes_per_token = token * dice.between(1, 4),
                           .recomputable = true,
                           .cost = {.flops = flops / dice.between(3, 30)},
                           .tensors = dice.between(1, 2)});
  }
  model.blocks.push_back(layer);
}

ActivationPlan random_activations(Dice& dice, const ModelLayout& model, SweepSize size) {
  ActivationPlan activations{size};
  for (const BlockLayout& block : model.blocks) {
    std::vector<StashPolicy>& policies = activations.saved.emplace_back();
    for (const SavedEntry& entry : block.saved) {
      const StashPolicy policy = random_policy(dice);
      const bool possible = entry.recomputable || policy != StashPolicy::kRecompute;
      policies.push_back(possible ? policy : StashPolicy::kKeep);
    }
  }
  return activations;
}

void append(Schedule& all, const Schedule& more) {
  all.insert(all.end(), more.begin(), more.end());
}

}  // namespace

void for_all_seeds(int count, const std::function<void(Dice&)>& property) {
  if (const char* cases = std::getenv("SLUICE_TEST_CASES")) count = std::stoi(cases);
  for (int seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(str("seed ", seed));
    Dice dice(seed);
    EXPECT_NO_THROW(property(dice));
  }
}

ModelLayout random_model(Dice& dice) {
  ModelLayout model{.precision = dice.pick({DType::kFp32, DType::kBf16}),
                    .sequence_length = dice.pick({1, 33, 512, 2047})};
  const int64_t hidden = dice.pick({3, 130, 769, 2048});
  const int64_t vocabulary = dice.pick({5, 257, 50257});
  const int64_t token = hidden * size_of(model.precision);
  const int embedding = add_unit(model, "embedding", {vocabulary, hidden});
  model.blocks.push_back({.name = "embedding",
                          .units = {embedding},
                          .backward_reads_weights = false,
                          .output_bytes_per_token = token});
  // Few layers as often as many: that is where leases and swaps meet the ends of a sweep.
  for (int left = dice.between(0, dice.pick({2, 12})); left > 0; --left) {
    add_layer(dice, model, hidden);
  }
  BlockLayout head{.name = "head",
                   .forward = {.flops = static_cast<double>(2 * vocabulary * hidden)},
                   .slice_tokens = 256,
                   .slice_bytes_per_token = vocabulary * size_of(model.precision)};
  if (dice.one_in(2)) {
    head.units = {add_unit(model, "norm", {hidden}), embedding};
  } else {
    head.units = {add_unit(model, "head", {vocabulary, hidden})};
  }
  model.blocks.push_back(head);
  const bool has_frozen_units = dice.one_in(3);
  const int spared = dice.between(0, narrow<int>(model.units.size()) - 1);
  for (int unit = 0; unit < std::ssize(model.units); ++unit) {
    std::optional<StateFormat>& state = model.units[unit].format.state;
    if (model.precision == DType::kBf16) {
      state = dice.pick({StateFormat::kFp32, StateFormat::kBf16, StateFormat::kInt8});
    }
    if (has_frozen_units && unit != spared && !dice.one_in(3)) state.reset();
  }
  return model;
}

Plan random_plan(Dice& dice, const ModelLayout& model) {
  const Machine machine = random_machine(dice, model);
  Plan plan{.device = machine.device,
            .mesh = {machine.ranks, dice.pick({1, 1, 3})},
            .overlap = random_overlap(dice)};
  plan.split = {.micro_tokens = dice.between(1, 3) * model.row_length(),
                .sweep = dice.between(1, 3),
                .sweeps = dice.pick({1, 1, 2, 3, 4})};
  plan.data = StepSizes::of_full_rows(model, 1, 1);

  const bool uniform = dice.one_in(2);
  Placement placement;
  while (plan.units.size() < model.units.size()) {
    if (plan.units.empty() || !uniform) {
      placement = {random_tier(dice), random_tier(dice), random_tier(dice)};
    }
    plan.units.push_back(placement);
  }
  const int64_t most = plan.split.micro_tokens;
  if (dice.one_in(2))
    plan.activations.push_back(
        random_activations(dice, model, {1, ceil_div(most, 2), ceil_div(most, 2)}));
  plan.activations.push_back(random_activations(
      dice, model, {plan.split.sweep, most, most * dice.between(1, plan.split.sweep)}));
  choose_lanes(model, machine, plan);
  return plan;
}

Machine random_machine(Dice& dice, const ModelLayout& model) {
  Machine machine{.device = dice.pick({DeviceKind::kCpu, DeviceKind::kCuda}),
                  .ranks = dice.pick({1, 1, 2, 3, 8}),
                  .threads = dice.pick({1, 2, 16})};
  machine.ranks_per_node = dice.pick({1, machine.ranks});
  machine.rates = Rates::built_in(machine.device, machine.threads);
  const auto state = static_cast<double>((16 * model.count_parameters()) + (8 * kMiB));
  for (const Tier tier : kTiers) {
    machine.budgets[tier] = static_cast<int64_t>(state * std::exp2(dice.between(-40, 25) / 10.0));
  }
  if (dice.one_in(2)) machine.budgets[Tier::kNvme] = 0;
  if (machine.device == DeviceKind::kCuda) {
    machine.budgets[Tier::kDevice] += 256 * kMiB;  // the libraries' workspaces
  } else {
    machine.shared_memory = dice.maybe(machine.budgets[Tier::kDevice] * 2);
  }
  return machine;
}

MemoryConfig random_tiers(Dice& dice) {
  return {.weights = dice.maybe(random_tier(dice)),
          .gradients = dice.maybe(random_tier(dice)),
          .optimizer = dice.maybe(random_tier(dice)),
          .activations = dice.maybe(random_policy(dice))};
}

PlanRequest random_request(Dice& dice) {
  return {
      .global_batch = dice.pick({1, 7, 32, 101}),
      .micro_batch = dice.maybe<int64_t>(dice.between(1, 9)),
      .sweep = dice.maybe<int64_t>(dice.between(1, 5)),
      .overlap = random_overlap(dice),
      .memory = dice.one_in(2) ? random_tiers(dice) : MemoryConfig(),
      .micro_tokens = dice.one_in(2) ? dice.maybe<int64_t>(dice.between(1, 5000)) : std::nullopt};
}

Rows::Rows(Dice& dice, const ModelLayout& model, int64_t count)
    : sizes{.most_rows = count, .has_full_rows = false} {
  const int longest = narrow<int>(model.row_length());
  const int usual = dice.between(1, longest);
  for (int step = 0; step < 4; ++step) {
    std::vector<int64_t>& rows = steps.emplace_back(dice.between(1, narrow<int>(count)));
    for (int64_t& tokens : rows) tokens = dice.between(1, dice.one_in(20) ? longest : usual);
    const StepSize before = sizes.bounds.empty() ? StepSize() : sizes.bounds.back();
    sizes.bounds.push_back({std::max(before.rows, std::ssize(rows)),
                            std::max(before.tokens, std::reduce(rows.begin(), rows.end())),
                            std::max(before.longest, std::ranges::max(rows))});
  }
  sizes.usual = sizes.bounds.front();
  sizes.segment_length = usual;
}

Sweeps random_sweeps(Dice& dice, const Plan& plan, int count) {
  Sweeps sweeps(count);
  for (std::vector<int64_t>& sweep : sweeps) {
    const SweepSize size =
        plan.activations.at(dice.between(0, narrow<int>(plan.activations.size()) - 1)).size;
    int64_t room = size.tokens;
    for (int left = dice.one_in(6) ? 0 : size.micro_batches; left > 0 && room > 0; --left) {
      const int most = narrow<int>(std::min(room, size.micro_tokens));
      room -= sweep.emplace_back(dice.one_in(2) ? most : dice.between(1, most));
    }
  }
  return sweeps;
}

Schedule step_of(const Plan& plan, const Schedules& schedules, const Sweeps& sweeps) {
  Schedule step;
  for (const std::vector<int64_t>& sweep : sweeps) {
    append(step,
           schedules.sweep({.first = &sweep == &sweeps.front(), .last = &sweep == &sweeps.back()},
                           sweep));
  }
  append(step, schedules.finish);
  if (plan.overlap == Overlap::kNone) append(step, schedules.drain);
  return step;
}

Schedule run_of(Dice& dice, const ModelLayout& model, const Plan& plan, int rank) {
  const Schedules schedules(model, plan, rank);
  Schedule run;
  for (const int sweeps : {plan.split.sweeps, 1})
    append(run, step_of(plan, schedules, random_sweeps(dice, plan, sweeps)));
  append(run, schedules.sweep({.training = false}, random_sweeps(dice, plan, 1)[0]));
  append(run, step_of(plan, schedules, random_sweeps(dice, plan, plan.split.sweeps)));
  append(run, schedules.drain);
  return run;
}

}  // namespace sluice::plan
