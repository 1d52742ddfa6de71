#include "sluice/scaler/sharded_grad_scaler.h"

#include <cmath>
#include <limits>
#include <map>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/full.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

bool is_last_rank() { return world().rank() == world().size() - 1; }

at::Tensor filled(double value, at::Device device = at::kCPU, at::ScalarType type = at::kFloat) {
  return at::full({1000}, value, at::TensorOptions(type).device(device));
}

bool holds_only(const at::Tensor& tensor, double value) {
  return tensor.eq(value).all().item<bool>();
}

// The operator that torch.amp.GradScaler.update() calls is the oracle.
TEST(LossScaleTest, GivesTorchsScalesOnScriptedOverflows) {
  const std::vector<ScalerConfig> configs{
      {.growth_interval = 3, .min_scale = 1e-30},
      {.growth_factor = 1.7, .backoff_factor = 0.3, .growth_interval = 2, .min_scale = 1e-30},
      {.initial_scale = 1e30, .growth_factor = 10, .growth_interval = 1}};  // to fp32's limit
  for (const ScalerConfig& config : configs) {
    LossScale policy(config);
    at::Tensor scale = at::full({1}, config.initial_scale, at::kFloat);
    at::Tensor tracker = at::full({1}, 0, at::kInt);
    for (int step = 0; step < 300; ++step) {
      const bool overflow = RandomKey(config.growth_interval).bits(step) % 5 == 0;
      policy.update(overflow);
      at::_amp_update_scale_(scale, tracker, at::full({1}, overflow ? 1 : 0, at::kFloat),
                             config.growth_factor, config.backoff_factor, config.growth_interval);
      ASSERT_EQ(policy.scale(), scale.item<float>()) << "at step " << step;
    }
  }
}

// The parameter is the device on which flags are reduced.
class ScalerTest : public testing::TestWithParam<DeviceKind> {
 public:
  static void TearDownTestSuite() { connections().clear(); }

 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
  }

  static ShardedGradScaler make_scaler(bool enabled = true, DeviceKind kind = GetParam()) {
    auto& [device, group] = connection(kind);
    return {{.initial_scale = 8, .growth_interval = 2}, *device, *group, enabled};
  }

  static at::Device own_device() {
    if (GetParam() == DeviceKind::kCpu) return at::kCPU;
    return {at::kCUDA, static_cast<at::DeviceIndex>(connection(GetParam()).device->index())};
  }

  // The last rank has gradients on both sides, the first of several has none, and the rest have
  // offloaded ones only. All are 24, which is 3 once unscaled.
  static Tensors uneven_gradients() {
    if (is_last_rank()) {
      return {filled(24), filled(24, own_device()), filled(24, own_device(), at::kHalf)};
    }
    return world().rank() == 0 ? Tensors{} : Tensors{filled(24)};
  }

 private:
  struct Connection {
    std::unique_ptr<Device> device;
    std::shared_ptr<Communicator> group;
  };

  // Kept between tests, because NCCL takes seconds to connect.
  static std::map<DeviceKind, Connection>& connections() {
    static std::map<DeviceKind, Connection> all;
    return all;
  }

  static Connection& connection(DeviceKind kind) {
    Connection& found = connections()[kind];
    if (!found.device) {
      found.device = world().open_device(kind);
      found.group = world().connect(*found.device);
    }
    return found;
  }
};
SLUICE_ON_EVERY_DEVICE(ScalerTest);

TEST_P(ScalerTest, SumsRecordsOfAnyLengthEnabledOrNot) {
  const int ranks = world().size();
  for (const bool enabled : {true, false}) {
    ShardedGradScaler scaler = make_scaler(enabled);
    for (const int length : {0, 1, 37, 4096, 9001}) {
      std::vector<double> record;
      std::vector<double> expected;
      for (int i = 0; i < length; ++i) {
        record.push_back((i + 0.5) * (world().rank() + 1));
        expected.push_back((i + 0.5) * ranks * (ranks + 1) / 2);
      }
      scaler.reduce(record);
      EXPECT_EQ(record, expected);
    }
  }
}

TEST_P(ScalerTest, ARecordCarriesOneRanksOverflowToAll) {
  std::vector<double> record{1, is_last_rank() ? kInfinity : 1, is_last_rank() ? kNan : 1};
  make_scaler().reduce(record);
  EXPECT_THAT(record, testing::ElementsAre(world().size(), kInfinity, testing::IsNan()));
}

TEST_P(ScalerTest, UnscalesOnceWhereverGradientsLiveAndGrows) {
  ShardedGradScaler scaler = make_scaler();
  int applied = 0;
  for (const bool unscale_first : {false, true}) {
    const Tensors gradients = uneven_gradients();
    if (unscale_first) scaler.unscale(gradients);
    EXPECT_TRUE(scaler.step(gradients, [&] { ++applied; }));
    for (const at::Tensor& gradient : gradients) EXPECT_TRUE(holds_only(gradient, 3));
    EXPECT_EQ(scaler.update(), ScaleOutcome::kClean);
  }
  EXPECT_EQ(applied, 2);
  EXPECT_EQ(scaler.scale(), 16);
}

TEST_P(ScalerTest, OneBadValueInTheLastRankMakesAllSkip) {
  // MPI can reduce the flags of gradients on a GPU too.
  for (const DeviceKind reduced_on : {GetParam(), DeviceKind::kCpu}) {
    for (const double bad : {kInfinity, kNan}) {
      for (const int place : {0, 1, 2}) {
        ShardedGradScaler scaler = make_scaler(/*enabled=*/true, reduced_on);
        const Tensors gradients = uneven_gradients();
        if (is_last_rank()) gradients[place].select(0, 999).fill_(bad);
        EXPECT_FALSE(scaler.step(gradients, [] { ADD_FAILURE() << "the step was applied"; }));
        EXPECT_EQ(scaler.update(), ScaleOutcome::kSearching);
        EXPECT_EQ(scaler.scale(), 4);
        EXPECT_TRUE(scaler.step(uneven_gradients(), [] {})) << "a flag outlived its step";
      }
    }
  }
}

TEST_P(ScalerTest, RescuesAGradientThatFp16WouldLose) {
  ShardedGradScaler scaler = make_scaler();
  const at::Tensor weights = filled(1, own_device()).requires_grad_();
  scaler.scale(weights.to(at::kHalf).to(at::kFloat).sum().mul(0x1p-26)).backward();
  const Tensors gradients{weights.grad(), at::Tensor()};
  scaler.unscale(gradients);
  EXPECT_TRUE(holds_only(weights.grad(), 0x1p-26));
}

TEST_P(ScalerTest, LeavesTensorsAloneWhenNotEnabled) {
  ShardedGradScaler scaler = make_scaler(/*enabled=*/false);
  scaler.load_state(make_scaler().state());
  const Tensors gradients{filled(24, own_device())};
  bool applied = false;
  EXPECT_TRUE(holds_only(scaler.scale(gradients[0]), 24));
  EXPECT_TRUE(scaler.step(gradients, [&] { applied = true; }));
  EXPECT_TRUE(applied && holds_only(gradients[0], 24));
  EXPECT_EQ(scaler.update(), ScaleOutcome::kClean);
  EXPECT_EQ(scaler.update(/*overflow=*/true), ScaleOutcome::kFixed);
  EXPECT_EQ(scaler.scale(), 1);
}

TEST_P(ScalerTest, ResumesFromItsState) {
  ShardedGradScaler saved = make_scaler();
  saved.update(/*overflow=*/true);
  ShardedGradScaler resumed = make_scaler();
  resumed.load_state(saved.state());
  resumed.load_state(make_scaler(/*enabled=*/false).state());
  EXPECT_EQ(resumed.scale(), 4);
}

TEST_P(ScalerTest, RefusesCallsOutOfOrder) {
  ShardedGradScaler scaler = make_scaler();
  EXPECT_THAT([&] { scaler.update(); }, throws<Error>("before update()"));
  scaler.step({}, [] {});
  EXPECT_THAT([&] { scaler.unscale({}); }, throws<Error>("unscaled already"));
  EXPECT_THAT([&] { scaler.step({}, [] {}); }, throws<Error>("called already"));
}

}  // namespace
}  // namespace sluice
