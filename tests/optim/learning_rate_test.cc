#include "src/optim/learning_rate.h"

#include <numbers>
#include <vector>

#include <gmock/gmock.h>

namespace sluice::optim {
namespace {

constexpr double kPeak = 8;
constexpr double kRoot2 = std::numbers::sqrt2;

// The rate before each update, and after the last.
std::vector<double> rates(const LrConfig& config, int64_t steps) {
  std::vector<double> values;
  for (int64_t done = 0; done <= steps; ++done) {
    values.push_back(learning_rate(config, kPeak, done, steps));
  }
  return values;
}

auto are(const std::vector<double>& values) {
  return testing::Pointwise(testing::DoubleNear(1e-14), values);
}

TEST(LearningRateTest, ConstantHoldsThePeakAfterItsWarmUp) {
  EXPECT_THAT(rates({}, 2), are({8, 8, 8}));
  EXPECT_THAT(rates({.warmup_steps = 4, .min_lr = 1}, 5), are({0, 2, 4, 6, 8, 8}));
}

TEST(LearningRateTest, LinearReachesItsFloorAfterTheLastUpdate) {
  EXPECT_THAT(rates({LrShape::kLinear, 2}, 6), are({0, 4, 8, 6, 4, 2, 0}));
  EXPECT_THAT(rates({LrShape::kLinear, 2, 4}, 6), are({0, 4, 8, 7, 6, 5, 4}));
}

TEST(LearningRateTest, CosineTakesHalfAWave) {
  EXPECT_THAT(rates({LrShape::kCosine, 2}, 6),
              are({0, 4, 8, 4 + (2 * kRoot2), 4, 4 - (2 * kRoot2), 0}));
  EXPECT_THAT(rates({LrShape::kCosine, 0, 4}, 4), are({8, 6 + kRoot2, 6, 6 - kRoot2, 4}));
}

TEST(LearningRateTest, AShareOfTheRunRoundsUpAndAStepCountDown) {
  EXPECT_THAT(rates({.warmup_steps = 0.3}, 4), are({0, 4, 8, 8, 8}));
  EXPECT_THAT(rates({.warmup_steps = 2.9}, 4), are({0, 4, 8, 8, 8}));
  EXPECT_THAT(rates({.warmup_steps = 1}, 2), are({0, 8, 8}));
}

TEST(LearningRateTest, TheWarmUpMayFillOrOutlastTheRun) {
  EXPECT_THAT(rates({LrShape::kLinear, 2}, 2), are({0, 4, 0}));
  EXPECT_THAT(rates({LrShape::kCosine, 8}, 2), are({0, 1, 2}));
}

TEST(LearningRateTest, TheWarmUpMayStartAboveZero) {
  EXPECT_THAT(rates({.warmup_steps = 2, .warmup_min_lr = 4}, 3), are({4, 6, 8, 8}));
}

TEST(LearningRateTest, ALogarithmicWarmUpIsHalfwayAtTheRootOfItsLength) {
  const LrConfig config{.warmup_steps = 100, .warmup_type = WarmupType::kLog};
  EXPECT_EQ(learning_rate(config, kPeak, 0, 200), 0);
  EXPECT_DOUBLE_EQ(learning_rate(config, kPeak, 9, 200), 4);
  EXPECT_THAT(rates({.warmup_steps = 1, .warmup_type = WarmupType::kLog}, 2), are({0, 8, 8}));
}

TEST(LearningRateTest, TheDecayMayEndBeforeOrAfterTheRun) {
  EXPECT_THAT(rates({.type = LrShape::kLinear, .total_steps = 2}, 3), are({8, 4, 0, 0}));
  EXPECT_THAT(rates({.type = LrShape::kLinear, .total_steps = 8}, 2), are({8, 7, 6}));
}

// DeepSpeed refuses this. tests/deepspeed has the rates of what it accepts.
TEST(LearningRateTest, DeepSpeedsSchedulesStartAtThePeakWithNoWarmUp) {
  EXPECT_THAT(rates({LrShape::kWarmupLr}, 2), are({8, 8, 8}));
  EXPECT_THAT(rates({LrShape::kWarmupDecayLr}, 4), are({8, 8, 6, 4, 2}));
  EXPECT_THAT(rates({LrShape::kWarmupCosineLr}, 2), are({8, 4, 0}));
}

TEST(LearningRateTest, StaysAtTheFloorPastTheEnd) {
  for (const LrShape shape : {LrShape::kLinear, LrShape::kCosine}) {
    EXPECT_EQ(learning_rate({shape, 0, 1}, kPeak, 15, 10), 1);
  }
}

}  // namespace
}  // namespace sluice::optim
