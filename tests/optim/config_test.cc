#include "sluice/optim/config.h"

#include <gmock/gmock.h>

#include "core/fields.h"
#include "sluice/core/error.h"
#include "src/optim/learning_rate.h"
#include "tests/support/errors.h"

namespace sluice::optim {
namespace {

class OptimizerConfigTest : public testing::Test {
 protected:
  OptimizerConfigTest() {
    optimizer.declare(fields);
    schedule.declare(fields);
  }

  auto setting(const std::string& assignment) {
    return [this, assignment] { fields.apply_override(assignment); };
  }

  OptimizerConfig optimizer;
  LrConfig schedule;
  Fields fields;
};

TEST_F(OptimizerConfigTest, HasTheDocumentedKeysAndDefaults) {
  EXPECT_EQ(fields.to_json(), Json::parse(R"({
    "optimizer": {"type": "adamw", "lr": 1e-5, "betas": [0.9, 0.999], "eps": 1e-8,
                  "weight_decay": 0, "clip_norm": 1, "overlap": "auto", "state": "fp32"},
    "schedule": {"type": "constant", "warmup_steps": 0, "min_lr": 0, "warmup_min_lr": 0,
                 "warmup_type": "auto", "total_steps": "auto"}})"));
}

TEST_F(OptimizerConfigTest, ReadsEveryKey) {
  fields.read(Json::parse(R"({
    "optimizer": {"type": "adam", "lr": 3, "betas": [0, 0.5], "eps": 4, "weight_decay": 5,
                  "clip_norm": 0, "overlap": "none", "state": "int8"},
    "schedule": {"type": "cosine", "warmup_steps": 0.25, "min_lr": 2, "warmup_min_lr": 1,
                 "warmup_type": "log", "total_steps": 7}})"),
              "a test");
  EXPECT_THAT(optimizer, testing::FieldsAre(OptimizerType::kAdam, 3, testing::ElementsAre(0, 0.5),
                                            4, 5, 0, Overlap::kNone, StateFormat::kInt8));
  EXPECT_THAT(schedule, testing::FieldsAre(LrShape::kCosine, 0.25, 2, 1, WarmupType::kLog, 7));
}

TEST_F(OptimizerConfigTest, RefusesWhatTheUpdateCannotUse) {
  for (const std::string betas : {"[0.9,1]", "[-0.1,0.9]", "[0.9]", "[0.9,0.9,0.9]", "0.9"}) {
    EXPECT_THAT(setting("optimizer.betas=" + betas), throws<InputError>("two numbers"));
  }
  EXPECT_THAT(setting("optimizer.eps=0"), throws<InputError>("above 0"));
  EXPECT_THAT(setting("optimizer.lr=-1"), throws<InputError>("from 0 up"));
  EXPECT_THAT(setting("optimizer.state=int4"), throws<InputError>("fp32"));
}

TEST_F(OptimizerConfigTest, RefusesAFloorAboveThePeak) {
  schedule.min_lr = 0.1;
  EXPECT_NO_THROW(schedule.validate(0.1));
  EXPECT_THAT([&] { schedule.validate(3e-4); }, throws<InputError>("min_lr is 0.1", "0.0003"));
  schedule.warmup_min_lr = 0.2;
  EXPECT_THAT([&] { schedule.validate(0.1); }, throws<InputError>("warmup_min_lr is 0.2"));
}

}  // namespace
}  // namespace sluice::optim
