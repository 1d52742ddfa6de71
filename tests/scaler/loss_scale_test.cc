#include "sluice/scaler/loss_scale.h"

#include <string_view>
#include <vector>

#include <gmock/gmock.h>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using testing::Each;
using testing::ElementsAre;
using enum ScaleOutcome;

struct Course {
  std::vector<float> scales;
  std::vector<ScaleOutcome> outcomes;
};

// In a `script`, x is an overflow and a dot is a clean step.
Course play(LossScale& policy, std::string_view script) {
  Course course;
  for (const char step : script) {
    course.outcomes.push_back(policy.update(step == 'x'));
    course.scales.push_back(policy.scale());
  }
  return course;
}

TEST(LossScaleTest, OnlyGrowthRestoresTheHysteresis) {
  LossScale policy({.initial_scale = 64, .growth_interval = 2, .hysteresis = 3});
  EXPECT_THAT(play(policy, "x.xxx..xxx").scales,
              ElementsAre(64, 64, 64, 32, 16, 16, 32, 32, 32, 16));
}

TEST(LossScaleTest, SearchesDownToTheFloorAndSaysSoThere) {
  LossScale policy({.initial_scale = 8, .min_scale = 3});
  const auto [scales, outcomes] = play(policy, "xx.x");
  EXPECT_THAT(scales, ElementsAre(4, 3, 3, 3));
  EXPECT_THAT(outcomes, ElementsAre(kSearching, kSearching, kClean, kAtFloor));
}

TEST(LossScaleTest, FindsAFloorThatFp32CannotHold) {
  LossScale policy({.initial_scale = 0.15, .min_scale = 0.1});
  EXPECT_THAT(play(policy, "xx").outcomes, ElementsAre(kSearching, kAtFloor));
}

TEST(LossScaleTest, AFixedScaleNeitherSearchesNorHasAFloor) {
  ScalerConfig config = ScalerConfig::fixed(0.5);
  config.growth_interval = 1;
  LossScale policy(config);
  policy.load_state(LossScale({}).state());
  const auto [scales, outcomes] = play(policy, "x.x");
  EXPECT_THAT(scales, Each(0.5));
  EXPECT_THAT(outcomes, ElementsAre(kFixed, kClean, kFixed));
}

TEST(LossScaleTest, ResumesFromTextAfterEveryStep) {
  const ScalerConfig config{
      .growth_factor = 1.7, .backoff_factor = 0.3, .growth_interval = 3, .hysteresis = 2};
  constexpr std::string_view kScript = "..x.x....x..xx...x";
  for (size_t stop = 0; stop < kScript.size(); ++stop) {
    LossScale unbroken(config);
    play(unbroken, kScript.substr(0, stop));
    LossScale resumed(config);
    resumed.load_state(parse_json(to_text(unbroken.state()), "the test"));
    EXPECT_EQ(play(resumed, kScript.substr(stop)).scales,
              play(unbroken, kScript.substr(stop)).scales);
  }
}

TEST(LossScaleTest, ANewFloorBeatsASavedScale) {
  LossScale policy({.min_scale = 16});
  policy.load_state(LossScale({.initial_scale = 2}).state());
  EXPECT_EQ(policy.scale(), 16);
}

TEST(LossScaleTest, RefusesDamagedStateAndKeepsItsOwn) {
  LossScale policy({});
  const Json before = policy.state();
  const auto loading = [&](const char* text) {
    return [&policy, text] { policy.load_state(parse_json(text, "the test")); };
  };
  EXPECT_THAT(loading("[]"), throws<InputError>("scale is missing"));
  EXPECT_THAT(loading(R"({"scale": 0})"), throws<InputError>("scale is 0"));
  EXPECT_THAT(loading(R"({"scale": 1e39})"), throws<InputError>("scale is 1e+39"));
  EXPECT_THAT(loading(R"({"scale": 2, "clean_steps": -1})"), throws<InputError>("steps is -1"));
  EXPECT_EQ(policy.state(), before);
}

TEST(ScalerConfigTest, HasTheDocumentedKeysAndDefaults) {
  ScalerConfig config;
  Fields fields;
  config.declare(fields);
  EXPECT_EQ(fields.to_json(), parse_json(R"({"scaler": {
      "initial_scale": 65536, "growth_factor": 2, "backoff_factor": 0.5,
      "growth_interval": 2000, "hysteresis": 1, "min_scale": 1}})",
                                         "the test"));
}

TEST(ScalerConfigTest, RefusesValuesOutOfRange) {
  const auto making = [](ScalerConfig config) { return [config] { return LossScale(config); }; };
  EXPECT_THAT(making({.initial_scale = 0}), throws<InputError>("scaler.initial_scale is 0"));
  EXPECT_THAT(making({.growth_factor = 0.5}), throws<InputError>("scaler.growth_factor"));
  EXPECT_THAT(making({.backoff_factor = 2}), throws<InputError>("scaler.backoff_factor"));
  EXPECT_THAT(making({.hysteresis = 0}), throws<InputError>("scaler.hysteresis"));
  EXPECT_THAT(making({.initial_scale = 2, .min_scale = 4}), throws<InputError>("at least", "4"));
}

}  // namespace
}  // namespace sluice
