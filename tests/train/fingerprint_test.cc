#include "src/train/fingerprint.h"

#include <gmock/gmock.h>

namespace sluice::train {
namespace {

TEST(FingerprintTest, GrpoOfTheFirstReleaseHadTodaysDapoLoss) {
  const Json earlier{{"objective.type", "grpo"}, {"objective.loss", "sigmoid"}};
  EXPECT_THAT(changed_keys(earlier, {{"objective.loss", "dapo"}, {"objective.reward", "number"}}),
              testing::IsEmpty());
  EXPECT_THAT(changed_keys(earlier, {{"objective.loss", "gspo"}}),
              testing::ElementsAre("objective.loss"));
}

}  // namespace
}  // namespace sluice::train
