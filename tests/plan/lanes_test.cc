#include "src/plan/lanes.h"

#include <gtest/gtest.h>

#include "tests/plan/cases.h"

namespace sluice::plan {
namespace {

using enum Tier;
using Sites = Job::Sites;

// With several sweeps, so that the gradient is in fp32.
Sites sites_of(DeviceKind device, StateFormat state, Placement placement) {
  ModelLayout model{.precision = DType::kBf16};
  model.units = {{.format = {DType::kBf16, state}, .elements = kMiB}};
  return update_sites(model, {.device = device, .split = {.sweeps = 2}, .units = {placement}}, 0);
}

TEST(LanesTest, LeavesOutTheCoresWhereTheyWouldPutMoreOnTheLink) {
  constexpr DeviceKind kGpu = DeviceKind::kCuda;
  // The cores would fetch 6 bytes a parameter. The GPU returns 4 of compact state, or 10 of fp32.
  EXPECT_EQ(sites_of(kGpu, StateFormat::kBf16, {kDevice, kDevice, kHost}), Sites::kDevice);
  EXPECT_EQ(sites_of(kGpu, StateFormat::kFp32, {kDevice, kDevice, kHost}), Sites::kEither);
  EXPECT_EQ(sites_of(kGpu, StateFormat::kBf16, {kHost, kDevice, kHost}), Sites::kEither);
  EXPECT_EQ(sites_of(kGpu, StateFormat::kBf16, {kDevice, kHost, kHost}), Sites::kEither);
  // The link is not what limits these.
  EXPECT_EQ(sites_of(kGpu, StateFormat::kBf16, {kDevice, kDevice, kNvme}), Sites::kEither);
  EXPECT_EQ(sites_of(DeviceKind::kCpu, StateFormat::kBf16, {kDevice, kDevice, kHost}),
            Sites::kEither);
}

TEST(LanesTest, GivesEveryUpdateLanesAtItsSitesThatCanReachItsState) {
  for_all_seeds(300, [](Dice& dice) {
    const ModelLayout model = random_model(dice);
    const Plan plan = random_plan(dice, model);
    const PipelineShape& lanes = plan.update_lanes;
    for (const Operation& operation : step_of(plan, Schedules(model, plan, 0), {{}})) {
      if (operation.action != Action::kUpdate) continue;
      EXPECT_GT(operation.sites == Sites::kDevice ? lanes.device_lanes : lanes.host_lanes, 0);
      EXPECT_TRUE(plan.units[operation.unit].optimizer == kDevice || lanes.device_lanes_stage);
    }
  });
}

}  // namespace
}  // namespace sluice::plan
