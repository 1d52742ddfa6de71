// Placement never changes the result. Every run here is in test mode: streams pause at random, and
// released buffers are filled with NaN. tests/e2e checks the result itself against transformers.
#include "src/engine/engine.h"

#include <cmath>
#include <limits>
#include <random>

#include <ATen/Parallel.h>
#include <nlohmann/json.hpp>

#include "src/engine/objective.h"
#include "src/model/model.h"
#include "src/plan/activation_policy.h"
#include "src/plan/lanes.h"
#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

constexpr int64_t kLength = 12;
constexpr int64_t kRowsPerRank = 3;
constexpr std::array kPolicies{StashPolicy::kKeep, StashPolicy::kRecompute, StashPolicy::kHost,
                               StashPolicy::kNvme};

// GPT-2 with dropout and tied weights. Its embedding spans several chunks, even on three ranks.
Architecture tiny_architecture(size_t layers) {
  return {.family = Family::kGpt2,
          .vocabulary = 1601,
          .hidden = 16,
          .feed_forward = 23,
          .heads = 2,
          .key_value_heads = 2,
          .head_dim = 8,
          .layers = std::vector<Architecture::Layer>(layers),
          .max_positions = kLength,
          .norm = NormKind::kLayer,
          .norm_eps = 1e-5F,
          .activation = Activation::kGeluTanh,
          .qkv_bias = true,
          .tied = true,
          .dropouts = {0.1F, 0.1F, 0.1F}};
}

// The summed loss, times `factor`.
class SummedLoss final : public Objective {
 public:
  explicit SummedLoss(const Model& model, double factor = 1)
      : head_(*model.head), factor_(factor) {}

  at::Tensor differentiate(const BlockCall& call, const at::Tensor& input) override {
    const auto result =
        head_.backward(call, input, input.new_full({input.size(0)}, -factor_, at::kFloat));
    parts_.push_back(result.log_probabilities);
    return result.grad_input;
  }
  void evaluate(const BlockCall& call, const at::Tensor& input) override {
    parts_.push_back(head_.log_probabilities(call, input));
  }
  std::vector<double> totals() const override {
    double sum = 0;
    for (const at::Tensor& part : parts_) sum -= part.sum(at::kDouble).item<double>();
    return {sum};
  }

 private:
  const Head& head_;
  double factor_;
  std::vector<at::Tensor> parts_;
};

// Rows of different lengths. In odd steps the last rank has one only, or none if it is not alone.
RankBatch batch_of(int step) {
  RankBatch batch{.first_row = world().rank() * kRowsPerRank};
  const bool short_of_rows = step % 2 == 1 && world().rank() == world().size() - 1;
  const int64_t fewer = world().size() == 1 ? 1 : 0;
  for (int64_t i = 0; i < (short_of_rows ? fewer : kRowsPerRank); ++i) {
    const RandomKey key = RandomKey(step).with(batch.first_row + i);
    Row& row = batch.rows.emplace_back();
    row.segment_lengths = {static_cast<int32_t>(kLength - (3 * i))};
    for (int32_t at = 0; at < row.segment_lengths[0]; ++at) {
      row.tokens.push_back(static_cast<int32_t>(key.bits(at) % 1601));
      row.targets.push_back(static_cast<int32_t>(key.bits(at + 1) % 1601));
    }
  }
  return batch;
}

// Backward overlap cannot clip. The others do, in every step.
double clip_for(Overlap overlap) { return overlap == Overlap::kBackward ? 0 : 0.5; }

struct Outcome {
  std::vector<double> losses;
  std::vector<float> norms;
  std::vector<float> state;

  bool operator==(const Outcome&) const = default;
};

class EngineTest : public ::testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    at::set_num_threads(1);
    device_ = world().open_device(GetParam());
    group_ = world().connect(*device_);
  }

  void use_model(DType precision, size_t layers, const LoraConfig& lora = {}) {
    model_ = std::make_unique<Model>(tiny_architecture(layers),
                                     ModelOptions{GetParam(), precision, kLength, true, lora});
  }

  // Resident, with nothing recomputed and a serial update.
  Plan plain_plan(int sweep) const {
    Plan plan{GetParam(), world().size(), {kRowsPerRank, 1, sweep}, Overlap::kNone};
    plan.units.resize(model_->layout.units.size());
    set_activation_policies(model_->layout, StashPolicy::kKeep, StashPolicy::kKeep, plan);
    return plan;
  }

  Plan random_plan(int sweep, Overlap overlap, std::mt19937& random) const {
    Plan plan = plain_plan(sweep);
    plan.overlap = overlap;
    const auto tier = [&] { return kTiers.at(random() % kTiers.size()); };
    for (Placement& unit : plan.units) unit = {tier(), tier(), tier()};
    for (std::vector<StashPolicy>& block : plan.saved) {
      for (StashPolicy& entry : block) entry = kPolicies.at(random() % kPolicies.size());
      if (!block.empty() && block[0] == StashPolicy::kRecompute) block[0] = StashPolicy::kKeep;
    }
    return plan;
  }

  std::unique_ptr<Engine> start(Plan plan, double clip_norm) {
    Machine machine{GetParam(), world().size(), world().size(), 2};
    for (const Tier tier : kTiers) machine.budgets[tier] = kGiB;
    choose_lanes(model_->layout, machine, plan);
    plan.update_lanes.lane_bytes = plan.transfer_lanes.lane_bytes = PipelineShape::kMinLaneBytes;
    auto engine = std::make_unique<Engine>(
        *model_, plan, OptimizerConfig{.weight_decay = 0.1, .clip_norm = clip_norm},
        ScalerConfig{.initial_scale = 8},
        Engine::Resources{world(), *device_, *group_, {swap_.path()}});
    engine->shards().load(StatePart::kMaster, [](int unit, int64_t first, Buffer master) {
      for (int64_t i = 0; i < master.elements; ++i) {
        master.as<float>()[i] = 0.3F * RandomKey(unit).normal(first + i);
      }
    });
    return engine;
  }

  StepResult step(Engine& engine, int number, double factor = 1) const {
    SummedLoss loss(*model_, factor * engine.scaler().scale());
    return engine.step(batch_of(number), loss, {1e-2, RandomKey(number)});
  }

  std::vector<float> state_of(Engine& engine) const {
    std::vector<float> all;
    for (const int unit : model_->layout.trained_units()) {
      std::vector<float> shard(model_->layout.units[unit].shard_elements(world().size()));
      for (const StatePart part : kStateParts) {
        engine.shards().read(unit, part, 0, buffer_of(shard));
        all.insert(all.end(), shard.begin(), shard.end());
      }
    }
    return all;
  }

  Outcome train(const Plan& plan, double clip_norm, int steps, bool evaluate = false) {
    const std::unique_ptr<Engine> engine = start(plan, clip_norm);
    Outcome outcome;
    for (int number = 0; number < steps; ++number) {
      const StepResult result = step(*engine, number);
      EXPECT_TRUE(result.applied && result.grad_norm > clip_norm);
      outcome.losses.push_back(result.totals[0]);
      outcome.norms.push_back(result.grad_norm);
      if (evaluate && number == 1) {
        SummedLoss loss(*model_);
        engine->evaluate(batch_of(8), loss);
        outcome.losses.push_back(engine->totals_of(loss)[0]);
      }
    }
    outcome.state = state_of(*engine);
    return outcome;
  }

  // Of the tiers and the stash policies.
  void check_every_combination(Overlap overlap) {
    use_model(DType::kBf16, 1);
    Plan plan = plain_plan(2);
    const Outcome expected = train(plan, clip_for(overlap), 2);
    plan.overlap = overlap;
    for (size_t tiers = 0; tiers < 27; ++tiers) {
      const Placement placement{kTiers.at(tiers % 3), kTiers.at(tiers / 3 % 3),
                                kTiers.at(tiers / 9)};
      std::ranges::fill(plan.units, placement);
      for (const StashPolicy policy : kPolicies) {
        set_activation_policies(model_->layout, policy,
                                policy == StashPolicy::kRecompute ? StashPolicy::kKeep : policy,
                                plan);
        EXPECT_TRUE(train(plan, clip_for(overlap), 2) == expected)
            << to_text(describe(plan, model_->layout));
      }
    }
  }

  std::unique_ptr<Model> model_;

 private:
  ScratchFolder swap_;
  std::unique_ptr<Device> device_;
  std::shared_ptr<Communicator> group_;
};
SLUICE_ON_EVERY_DEVICE(EngineTest);

TEST_P(EngineTest, EveryCombinationWithNoOverlapGivesTheBitsOfResidentAndSerial) {
  check_every_combination(Overlap::kNone);
}

TEST_P(EngineTest, EveryCombinationWithForwardOverlapGivesTheBitsOfResidentAndSerial) {
  check_every_combination(Overlap::kForward);
}

TEST_P(EngineTest, EveryCombinationWithBackwardOverlapGivesTheBitsOfResidentAndSerial) {
  check_every_combination(Overlap::kBackward);
}

TEST_P(EngineTest, PlansThatDifferByUnitAndEntryGiveThoseBitsToo) {
  std::mt19937 random(1);
  for (const DType precision : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    use_model(precision, 3);
    for (const int sweep : {1, 3}) {
      for (const Overlap overlap : {Overlap::kForward, Overlap::kBackward}) {
        if (precision == DType::kFp16 && overlap == Overlap::kBackward) continue;
        const Outcome expected = train(plain_plan(sweep), clip_for(overlap), 3, true);
        for (int trial = 0; trial < 3; ++trial) {
          const Plan plan = random_plan(sweep, overlap, random);
          EXPECT_TRUE(train(plan, clip_for(overlap), 3, true) == expected)
              << to_text(describe(plan, model_->layout));
        }
      }
    }
  }
}

TEST_P(EngineTest, FrozenUnitsGiveThoseBitsTooAndNeverChange) {
  std::mt19937 random(2);
  use_model(DType::kBf16, 2, {.enabled = true, .rank = 3, .dropout = 0.1});
  for (const int sweep : {1, 3}) {
    for (const Overlap overlap : {Overlap::kForward, Overlap::kBackward}) {
      const Outcome expected = train(plain_plan(sweep), clip_for(overlap), 3, true);
      for (int trial = 0; trial < 4; ++trial) {
        const Plan plan = random_plan(sweep, overlap, random);
        EXPECT_TRUE(train(plan, clip_for(overlap), 3, true) == expected)
            << to_text(describe(plan, model_->layout));
      }
    }
  }

  const std::unique_ptr<Engine> engine = start(plain_plan(1), 0.5);
  const auto first_layer = [&] {
    std::vector<float> shard(model_->layout.units[1].shard_elements(world().size()));
    engine->shards().read(1, StatePart::kMaster, 0, buffer_of(shard));
    return shard;
  };
  const std::vector<float> before = first_layer();
  EXPECT_TRUE(step(*engine, 0).applied);
  EXPECT_EQ(first_layer(), before);
}

TEST_P(EngineTest, OneRanksNonFiniteGradientMakesAllSkipWithStateUntouched) {
  use_model(DType::kFp16, 1);
  const double poison =
      world().rank() == world().size() - 1 ? std::numeric_limits<double>::infinity() : 1;
  for (const int sweep : {1, 3}) {
    for (const Tier tier : kTiers) {
      Plan plan = plain_plan(sweep);
      plan.overlap = Overlap::kForward;
      std::ranges::fill(plan.units, Placement{tier, tier, tier});
      const std::unique_ptr<Engine> engine = start(plan, 0.5);
      step(*engine, 0);
      const std::vector<float> before = state_of(*engine);
      const StepResult skipped = step(*engine, 2, poison);
      EXPECT_FALSE(skipped.applied);
      EXPECT_TRUE(skipped.non_finite_unit.has_value());
      EXPECT_EQ(engine->updates(), 1);
      EXPECT_EQ(engine->scaler().scale(), 4);
      EXPECT_TRUE(state_of(*engine) == before) << name_of(tier);
      EXPECT_TRUE(step(*engine, 1).applied);
    }
  }
}

TEST_P(EngineTest, BackwardOverlapNeverAppliesANonFiniteGradient) {
  use_model(DType::kFp32, 1);
  Plan plan = plain_plan(3);
  plan.overlap = Overlap::kBackward;
  const std::unique_ptr<Engine> engine = start(plan, 0);
  EXPECT_TRUE(step(*engine, 0, std::nan("")).non_finite_unit.has_value());
  EXPECT_TRUE(std::ranges::all_of(state_of(*engine), [](float x) { return std::isfinite(x); }));
}

}  // namespace
}  // namespace sluice
