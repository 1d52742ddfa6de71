#include "src/checkpoint/config.h"

#include <gtest/gtest.h>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice::checkpoint {
namespace {

// After the override, and a round trip through the config's own JSON.
CheckpointConfig with(const std::string& assignment) {
  CheckpointConfig first;
  CheckpointConfig second;
  Fields of_first;
  Fields of_second;
  first.declare(of_first);
  second.declare(of_second);
  of_first.apply_override(assignment);
  of_second.read(of_first.to_json(), "the copy");
  return second;
}

TEST(CheckpointConfigTest, EveryIsStepsOrATime) {
  EXPECT_EQ(with("checkpoint.every=30").every->steps, 30);
  EXPECT_EQ(with("checkpoint.every=30m").every->seconds, 1800);
  EXPECT_EQ(with("checkpoint.every=3h 50m").every->seconds, 13800);
  EXPECT_EQ(with("checkpoint.every=1.5d0.25s").every->seconds, 129600.25);
  EXPECT_EQ(with("checkpoint.every=30").every->seconds, 0);
  for (const char* assignment : {R"(checkpoint.every=["30m", 500])", "checkpoint.keep=1"}) {
    EXPECT_EQ(with(assignment).every->steps, 500);
    EXPECT_EQ(with(assignment).every->seconds, 1800);
  }
  EXPECT_FALSE(with("checkpoint.every=null").every);
  for (const std::string bad :
       {"0", "0s", "-5m", "m", "5x", "3h50", "nans", "infh", "[]", "[1,2]"}) {
    EXPECT_THAT([&] { with("checkpoint.every=" + bad); }, throws<InputError>("steps or a time"));
  }
}

TEST(CheckpointConfigTest, ResumeIsAutoFalseOrAPath) {
  EXPECT_FALSE(with("checkpoint.resume=false").resume.allowed);
  EXPECT_FALSE(with("checkpoint.resume=auto").resume.from);
  EXPECT_EQ(with("checkpoint.resume=runs/a").resume.from, "runs/a");
}

}  // namespace
}  // namespace sluice::checkpoint
