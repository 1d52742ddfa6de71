#include "src/optim/state.h"

#include <cmath>
#include <vector>

#include <gmock/gmock.h>

#include "tests/optim/sites.h"
#include "tests/support/errors.h"

namespace sluice::optim {
namespace {

struct Halves {
  explicit Halves(std::vector<float> master) : weights(master.size()), remainder(master.size()) {
    split_master(buffer_of(master), buffer_of(weights), buffer_of(remainder));
  }

  std::vector<float> joined() {
    std::vector<float> master(weights.size());
    join_master(buffer_of(master), buffer_of(weights), buffer_of(remainder));
    return master;
  }

  std::vector<uint16_t> weights;
  std::vector<int16_t> remainder;
};

// Every upper half, with the lower halves at which rounding or the remainder's sign turns.
std::vector<float> turning_points(bool nan) {
  std::vector<float> values;
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const uint32_t low : {0x0000, 0x0001, 0x7FFF, 0x8000, 0x8001, 0xFFFF}) {
      const auto value = from_bits<float>((high << 16U) | low);
      if (std::isnan(value) == nan) values.push_back(value);
    }
  }
  return values;
}

TEST(MasterTest, JoinUndoesSplit) {
  const std::vector<float> master = turning_points(/*nan=*/false);
  EXPECT_EQ(bits_of(Halves(master).joined()), bits_of(master));
}

TEST(MasterTest, WeightsAreTheNearestBf16WithTiesAwayFromZero) {
  const std::vector<float> master = turning_points(/*nan=*/false);
  const Halves halves(master);
  for (size_t i = 0; i < master.size(); ++i) {
    const auto bits = from_bits<uint32_t>(master[i]);
    const bool tie = (bits & 0xFFFFU) == 0x8000;
    ASSERT_EQ(halves.weights[i], tie ? (bits >> 16U) + 1 : round_to_bf16(master[i])) << master[i];
  }
}

TEST(MasterTest, ANanStaysOneInTheWeights) {
  for (const uint16_t weight : Halves(turning_points(/*nan=*/true)).weights) {
    ASSERT_TRUE(std::isnan(widen_bf16(weight)));
  }
}

TEST(MasterTest, Fp32WeightsAreTheMaster) {
  std::vector<float> master{1.0000001F, -0.0F, 1e-42F};
  std::vector<float> weights(3);
  std::vector<float> joined(3);
  split_master(buffer_of(master), buffer_of(weights), {});
  join_master(buffer_of(joined), buffer_of(weights), {});
  EXPECT_EQ(bits_of(weights), bits_of(master));
  EXPECT_EQ(bits_of(joined), bits_of(master));
}

TEST(MasterTest, Fp16WeightsKeepTheWholeMasterBeside) {
  std::vector<float> master{1.0000001F, -1e-20F, 1e6F};
  std::vector<uint16_t> halves(3);
  std::vector<float> remainder(3);
  std::vector<float> joined(3);
  const Buffer weights = buffer_of(halves, DType::kFp16);
  split_master(buffer_of(master), weights, buffer_of(remainder));
  join_master(buffer_of(joined), weights, buffer_of(remainder));
  EXPECT_THAT(halves, testing::ElementsAre(0x3C00, 0x8000, 0x7C00));
  EXPECT_EQ(bits_of(joined), bits_of(master));

  std::vector<int16_t> too_narrow(3);
  EXPECT_THAT([&] { split_master(buffer_of(master), weights, buffer_of(too_narrow)); },
              throws<Error>("3 fp32 are needed"));
}

TEST(MasterTest, Bf16WeightsNeedARemainder) {
  std::vector<float> master(3);
  std::vector<uint16_t> weights(3);
  EXPECT_THAT([&] { split_master(buffer_of(master), buffer_of(weights), {}); },
              throws<Error>("3 int16 are needed"));
}

}  // namespace
}  // namespace sluice::optim
