// Placement never changes the result. Every run here is in test mode: streams pause at random, and
// released buffers are filled with NaN. tests/e2e checks the result itself against transformers.
#include <chrono>
#include <cmath>
#include <limits>
#include <random>
#include <thread>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <nlohmann/json.hpp>

#include "src/engine/hook_driver.h"
#include "src/engine/schedule_driver.h"
#include "src/nn/decoder.h"
#include "src/plan/activation_policy.h"
#include "src/plan/lanes.h"
#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_models.h"

namespace sluice::engine {
namespace {

constexpr int64_t kLength = 12;
constexpr int64_t kRowsPerRank = 3;
constexpr std::array kPolicies{StashPolicy::kKeep, StashPolicy::kRecompute, StashPolicy::kHost,
                               StashPolicy::kNvme};

// GPT-2 with dropout and tied weights. Its embedding spans several chunks, even on three ranks.
models::Architecture tiny_architecture(size_t layers) {
  return architecture_from({{"model_type", "gpt2"},
                            {"vocab_size", 1601},
                            {"n_embd", 16},
                            {"n_inner", 23},
                            {"n_head", 2},
                            {"n_layer", layers},
                            {"n_positions", kLength}});
}

// Rows of different lengths. In odd steps the last rank has one only, or none if it is not alone.
std::vector<data::Row> rows_of(int step) {
  std::vector<data::Row> rows;
  const bool short_of_rows = step % 2 == 1 && world().rank() == world().size() - 1;
  const int64_t fewer = world().size() == 1 ? 1 : 0;
  for (int64_t i = 0; i < (short_of_rows ? fewer : kRowsPerRank); ++i) {
    const RandomKey key = RandomKey(step).with((world().rank() * kRowsPerRank) + i);
    data::Row& row = rows.emplace_back();
    row.segment_lengths = {static_cast<int32_t>(kLength - (3 * i))};
    for (int32_t at = 0; at < row.segment_lengths[0]; ++at) {
      row.tokens.push_back(static_cast<int32_t>(key.bits(at) % 1601));
      row.targets.push_back(static_cast<int32_t>(key.bits(at + 1) % 1601));
    }
  }
  return rows;
}

// A pass over one step's rows, a micro-batch each. Its loss is their sum, times `factor`.
class SummedLoss {
 public:
  SummedLoss(const nn::Decoder& model, at::Device device, int step,
             std::optional<double> factor = std::nullopt)
      : rows_(rows_of(step)),
        pass_(model, split(device, factor ? std::optional(RandomKey(step)) : std::nullopt),
              [this, &head = model.head(), factor](const nn::Call& call, const at::Tensor& input) {
                const nn::Head::Result result =
                    factor ? head.run(call, input,
                                      input.new_full({input.size(0)}, -*factor, at::kFloat))
                           : head.run(call, input);
                parts_.push_back(result.log_probabilities);
                return result.grad_input;
              }) {}

  nn::DecoderPass& pass() { return pass_; }
  std::vector<double> totals() const {
    double sum = 0;
    for (const at::Tensor& part : parts_) sum -= part.sum(at::kDouble).item<double>();
    return {sum};
  }

 private:
  std::vector<nn::MicroBatch> split(at::Device device, std::optional<RandomKey> dropout) const {
    std::vector<nn::MicroBatch> batches;
    batches.reserve(rows_.size());
    for (int64_t i = 0; i < std::ssize(rows_); ++i) {
      batches.emplace_back(std::span(&rows_[i], 1), std::span(&places_.at(i), 1),
                           nn::MicroBatch::Setting{kLength, kLength, device, dropout});
    }
    return batches;
  }

  std::vector<data::Row> rows_;
  std::array<int64_t, kRowsPerRank> places_{world().rank() * kRowsPerRank,
                                            (world().rank() * kRowsPerRank) + 1,
                                            (world().rank() * kRowsPerRank) + 2};
  std::vector<at::Tensor> parts_;
  nn::DecoderPass pass_;
};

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
    groups_.emplace(world(), *device_, plan::Mesh{world().size()});
  }

  void use_model(DType precision, size_t layers, const checkpoint::LoraConfig& lora = {}) {
    model_ = std::make_unique<nn::Decoder>(
        tiny_architecture(layers), nn::DecoderOptions{GetParam(), precision, kLength, true, lora});
    layout_ = model_->layout();
  }

  // Resident, with nothing recomputed and a serial update.
  plan::Plan plain_plan(int sweep) const {
    plan::Plan plan{GetParam(),
                    {world().size()},
                    {1, kLength, sweep, narrow<int>(ceil_div(kRowsPerRank, sweep))},
                    Overlap::kNone};
    plan.data = plan::StepSizes::of_full_rows(layout_, kRowsPerRank, 1);
    plan.data.bounds.insert(plan.data.bounds.begin(), {1, kLength, kLength});
    plan.units.resize(layout_.units.size());
    plan::set_activation_policies(layout_, StashPolicy::kKeep, StashPolicy::kKeep, plan);
    return plan;
  }

  plan::Plan random_plan(int sweep, Overlap overlap, std::mt19937& random) const {
    plan::Plan plan = plain_plan(sweep);
    plan.overlap = overlap;
    const auto tier = [&] { return kTiers.at(random() % kTiers.size()); };
    for (plan::Placement& unit : plan.units) unit = {tier(), tier(), tier()};
    for (plan::ActivationPlan& activations : plan.activations) {
      for (std::vector<StashPolicy>& block : activations.saved) {
        for (StashPolicy& entry : block) entry = kPolicies.at(random() % kPolicies.size());
        if (!block.empty() && block[0] == StashPolicy::kRecompute) block[0] = StashPolicy::kKeep;
      }
    }
    return plan;
  }

  std::unique_ptr<ParameterStore> start(plan::Plan plan, double clip_norm) {
    plan::Machine machine{GetParam(), world().size(), world().size(), 2};
    for (const Tier tier : kTiers) machine.budgets[tier] = kGiB;
    plan::choose_lanes(layout_, machine, plan);
    plan.update_lanes.lane_bytes = plan.transfer_lanes.lane_bytes = PipelineShape::kMinLaneBytes;
    auto store = std::make_unique<ParameterStore>(
        layout_, plan, OptimizerConfig{.weight_decay = 0.1, .clip_norm = clip_norm},
        ScalerConfig{.initial_scale = 8},
        ParameterStore::Resources{world(), *device_, groups_.value(), {swap_.path()}});
    store->shards().load(optim::StatePart::kMaster, [](int unit, int64_t first, Buffer master) {
      for (int64_t i = 0; i < master.elements; ++i) {
        master.as<float>()[i] = 0.3F * RandomKey(unit).normal(first + i);
      }
    });
    return store;
  }

  StepResult step(ParameterStore& store, int number, double factor = 1) const {
    const kernels::ComputeScope scope = store.compute_scope();
    SummedLoss loss(*model_, store.device(), number, factor * store.scaler().scale());
    return ScheduleDriver(store).step(loss.pass(), store.plan().split.sweeps,
                                      {1e-2, [&] { return loss.totals(); }});
  }

  std::vector<float> state_of(ParameterStore& store) const {
    std::vector<float> all;
    for (const int unit : layout_.trained_units()) {
      std::vector<float> shard(layout_.units[unit].shard_elements(world().size()));
      for (const optim::StatePart part : optim::kStateParts) {
        store.shards().read(unit, part, 0, buffer_of(shard));
        all.insert(all.end(), shard.begin(), shard.end());
      }
    }
    return all;
  }

  Outcome train(const plan::Plan& plan, double clip_norm, int steps, bool evaluate = false) {
    const std::unique_ptr<ParameterStore> store = start(plan, clip_norm);
    Outcome outcome;
    for (int number = 0; number < steps; ++number) {
      const StepResult result = step(*store, number);
      EXPECT_TRUE(result.applied && result.grad_norm > clip_norm);
      outcome.losses.push_back(result.totals[0]);
      outcome.norms.push_back(result.grad_norm);
      if (evaluate && number == 1) {
        const kernels::ComputeScope scope = store->compute_scope();
        SummedLoss loss(*model_, store->device(), 8);
        ScheduleDriver(*store).evaluate(loss.pass(), plan.split.sweeps);
        outcome.losses.push_back(loss.totals()[0]);
      }
    }
    outcome.state = state_of(*store);
    return outcome;
  }

  // Of the tiers and the activations' policies.
  void check_every_combination(Overlap overlap) {
    use_model(DType::kBf16, 1);
    plan::Plan plan = plain_plan(2);
    const Outcome expected = train(plan, clip_for(overlap), 2);
    plan.overlap = overlap;
    for (size_t tiers = 0; tiers < 27; ++tiers) {
      const plan::Placement placement{kTiers.at(tiers % 3), kTiers.at(tiers / 3 % 3),
                                      kTiers.at(tiers / 9)};
      std::ranges::fill(plan.units, placement);
      for (const StashPolicy policy : kPolicies) {
        plan::set_activation_policies(
            layout_, policy, policy == StashPolicy::kRecompute ? StashPolicy::kKeep : policy, plan);
        EXPECT_TRUE(train(plan, clip_for(overlap), 2) == expected)
            << to_text(plan::describe(plan, layout_));
      }
    }
  }

  std::unique_ptr<nn::Decoder> model_;
  plan::ModelLayout layout_;

 private:
  ScratchFolder swap_;
  std::unique_ptr<Device> device_;
  std::optional<Groups> groups_;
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
          const plan::Plan plan = random_plan(sweep, overlap, random);
          EXPECT_TRUE(train(plan, clip_for(overlap), 3, true) == expected)
              << to_text(plan::describe(plan, layout_));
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
        const plan::Plan plan = random_plan(sweep, overlap, random);
        EXPECT_TRUE(train(plan, clip_for(overlap), 3, true) == expected)
            << to_text(plan::describe(plan, layout_));
      }
    }
  }

  const std::unique_ptr<ParameterStore> store = start(plain_plan(1), 0.5);
  const auto first_layer = [&] {
    std::vector<float> shard(layout_.units[1].shard_elements(world().size()));
    store->shards().read(1, optim::StatePart::kMaster, 0, buffer_of(shard));
    return shard;
  };
  const std::vector<float> before = first_layer();
  EXPECT_TRUE(step(*store, 0).applied);
  EXPECT_EQ(first_layer(), before);
}

// The steps after it are submitted while its readers are still at work.
TEST_P(EngineTest, ASnapshotHasTheStateOfItsStepWhateverFollows) {
  std::mt19937 random(3);
  use_model(DType::kBf16, 2);
  for (const Overlap overlap : {Overlap::kForward, Overlap::kBackward}) {
    const std::vector<float> expected = train(plain_plan(3), clip_for(overlap), 1).state;
    const std::vector<float> later = train(plain_plan(3), clip_for(overlap), 3).state;
    for (int trial = 0; trial < 4; ++trial) {
      const std::unique_ptr<ParameterStore> store =
          start(random_plan(3, overlap, random), clip_for(overlap));
      step(*store, 0);
      std::vector<float> seen(expected.size());
      float* next = seen.data();
      for (const int unit : layout_.trained_units()) {
        for (const optim::StatePart part : optim::kStateParts) {
          const auto copy_slowly = [next](int64_t first, Buffer piece) {
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
            std::copy_n(piece.as<float>(), piece.elements, next + first);
          };
          store->shards().snapshot(unit, part, copy_slowly, nullptr);
          next += layout_.units[unit].shard_elements(world().size());
        }
      }
      step(*store, 1);
      step(*store, 2);
      EXPECT_TRUE(state_of(*store) == later);
      EXPECT_TRUE(seen == expected);
    }
  }
}

TEST_P(EngineTest, UnderHooksACopyThatTheModelsWorkHidesIsNoWait) {
  use_model(DType::kFp32, 1);
  layout_.has_hooks = true;
  for (plan::UnitLayout& unit : std::span(layout_.units).subspan(1)) unit.format.state.reset();
  plan::Plan plan = plain_plan(1);
  plan.autograd.emplace();
  std::ranges::fill(plan.units, plan::Placement{.gradients = Tier::kHost});
  const std::unique_ptr<ParameterStore> store = start(plan, 0);
  Rendezvous rendezvous(world());
  HookDriver driver(*store, rendezvous);

  driver.add_gradient({0, 0}, at::ones({1}, store->device()), 1);
  driver.hand_in(0);
  std::this_thread::sleep_for(std::chrono::milliseconds(500));  // as if the model computed
  const HookDriver::Group group{{{0, 0}}};
  const StepResult result = driver.step({&group, 1}, {1e-2, [] { return std::vector(1, 0.0); }});
  EXPECT_TRUE(result.applied);
  EXPECT_EQ(result.stalls.at(static_cast<size_t>(Stall::kCopies)), 0);
}

// A unit's first update depends on the first gradient alone, and so on no other unit's format.
TEST_P(EngineTest, EachUnitIsUpdatedInItsOwnFormat) {
  constexpr std::array kFormats{StateFormat::kFp32, StateFormat::kBf16, StateFormat::kFp32};
  use_model(DType::kBf16, 1);
  const auto masters_with = [&](std::array<StateFormat, 3> formats) {
    for (size_t unit = 0; unit < formats.size(); ++unit)
      layout_.units[unit].format.state = formats.at(unit);
    const std::unique_ptr<ParameterStore> store = start(plain_plan(1), 0.5);
    // Values that every format holds exactly.
    store->shards().load(optim::StatePart::kMaster, [](int unit, int64_t first, Buffer master) {
      for (int64_t i = 0; i < master.elements; ++i) {
        master.as<float>()[i] = std::round(16 * RandomKey(unit).normal(first + i)) / 64;
      }
    });
    step(*store, 0);
    std::vector<std::vector<float>> masters;
    for (int unit = 0; unit < std::ssize(formats); ++unit) {
      masters.emplace_back(layout_.units[unit].shard_elements(world().size()));
      store->shards().read(unit, optim::StatePart::kMaster, 0, buffer_of(masters.back()));
    }
    return masters;
  };
  const auto mixed = masters_with(kFormats);
  const auto wide = masters_with({StateFormat::kFp32, StateFormat::kFp32, StateFormat::kFp32});
  const auto compact = masters_with({StateFormat::kBf16, StateFormat::kBf16, StateFormat::kBf16});
  EXPECT_NE(wide[1], compact[1]);
  EXPECT_EQ(mixed, (std::vector{wide[0], compact[1], wide[2]}));
}

TEST_P(EngineTest, OneRanksNonFiniteGradientMakesAllSkipWithStateUntouched) {
  use_model(DType::kFp16, 1);
  const double poison =
      world().rank() == world().size() - 1 ? std::numeric_limits<double>::infinity() : 1;
  for (const int sweep : {1, 3}) {
    for (const Tier tier : kTiers) {
      plan::Plan plan = plain_plan(sweep);
      plan.overlap = Overlap::kForward;
      std::ranges::fill(plan.units, plan::Placement{tier, tier, tier});
      const std::unique_ptr<ParameterStore> store = start(plan, 0.5);
      step(*store, 0);
      const std::vector<float> before = state_of(*store);
      const StepResult skipped = step(*store, 2, poison);
      EXPECT_FALSE(skipped.applied);
      EXPECT_TRUE(skipped.non_finite_unit.has_value());
      EXPECT_EQ(store->updates(), 1);
      EXPECT_EQ(store->scaler().scale(), 4);
      EXPECT_TRUE(state_of(*store) == before) << name_of(tier);
      EXPECT_TRUE(step(*store, 1).applied);
    }
  }
}

TEST_P(EngineTest, BackwardOverlapNeverAppliesANonFiniteGradient) {
  use_model(DType::kFp32, 1);
  plan::Plan plan = plain_plan(3);
  plan.overlap = Overlap::kBackward;
  const std::unique_ptr<ParameterStore> store = start(plan, 0);
  EXPECT_TRUE(step(*store, 0, std::nan("")).non_finite_unit.has_value());
  EXPECT_TRUE(std::ranges::all_of(state_of(*store), [](float x) { return std::isfinite(x); }));
}

}  // namespace
}  // namespace sluice::engine
