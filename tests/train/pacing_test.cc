#include "src/train/pacing.h"

#include <chrono>
#include <thread>

#include <gtest/gtest.h>

#include "sluice/core/numeric.h"

namespace sluice::train {
namespace {

// At the assumed rate its save takes an hour, which is all that the job has.
constexpr int64_t kCheckpointBytes = 1000 * kGiB;

config::Config with_an_hour() {
  config::Config config;
  config.train.max_time = 3600;
  return config;
}

TEST(PacingTest, TimesASaveEarlyAndThenGoesByIt) {
  World world;
  const config::Config config = with_an_hour();
  Pacing pacing(world, config, nullptr, kCheckpointBytes, std::nullopt);
  EXPECT_EQ(pacing.after_step(1).save, Pacing::Save::kIfRoom);
  pacing.saved(60);
  EXPECT_EQ(pacing.after_step(2).save, Pacing::Save::kNo);
  EXPECT_FALSE(pacing.after_step(3).interruption);
  pacing.saved(3000);
  EXPECT_EQ(pacing.after_step(4).interruption, "the time limit");
}

TEST(PacingTest, GoesByWhatAnEarlierJobHasMeasured) {
  World world;
  const config::Config config = with_an_hour();
  const Pacing::Decision quick = Pacing(world, config, nullptr, kCheckpointBytes, 60).after_step(1);
  EXPECT_EQ(quick.save, Pacing::Save::kNo);
  EXPECT_FALSE(quick.interruption);
  EXPECT_TRUE(Pacing(world, config, nullptr, kMiB, 3000).after_step(1).interruption);
}

TEST(PacingTest, LeavesTimeForTheSaveThatIsUnderWayAndAnother) {
  World world;
  const config::Config config = with_an_hour();
  Pacing pacing(world, config, nullptr, kCheckpointBytes, 1500);
  pacing.began_save();
  EXPECT_TRUE(pacing.after_step(1).interruption);
  pacing.saved(1500);
  EXPECT_FALSE(pacing.after_step(1).interruption);
}

TEST(PacingTest, TimeThatASaveHoldsAStepUpDoesNotMakeTheNextOneDue) {
  constexpr std::chrono::milliseconds kLongerThanTheInterval{300};
  World world;
  config::Config config;
  config.checkpoint.every = {.seconds = 0.25};
  Pacing pacing(world, config, nullptr, kMiB, 1000);
  pacing.began_save();
  std::this_thread::sleep_for(kLongerThanTheInterval);
  EXPECT_EQ(pacing.after_step(1).save, Pacing::Save::kNo);
  pacing.saved(1000);
  std::this_thread::sleep_for(kLongerThanTheInterval);
  EXPECT_EQ(pacing.after_step(2).save, Pacing::Save::kYes);
}

TEST(PacingTest, WithNoDeadlineSavesOnlyWhenThatIsDue) {
  World world;
  const config::Config config;
  Pacing pacing(world, config, nullptr, kCheckpointBytes, std::nullopt);
  EXPECT_EQ(pacing.after_step(1).save, Pacing::Save::kNo);
  EXPECT_EQ(pacing.after_step(500).save, Pacing::Save::kYes);
}

}  // namespace
}  // namespace sluice::train
