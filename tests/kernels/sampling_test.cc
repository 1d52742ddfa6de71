#include "src/kernels/sampling.h"

#include <cmath>
#include <utility>
#include <vector>

#include <ATen/ops/rand.h>

#include "tests/kernels/kernel_test.h"

namespace sluice::kernels {
namespace {

class SamplingTest : public KernelTest {
 protected:
  // The columns beyond the vocabulary are padding, as the head's are.
  at::Tensor draw(const at::Tensor& logits, int64_t vocabulary, double temperature,
                  const at::Tensor& uniform) const {
    return sample(tested(logits).slice(1, 0, vocabulary), {.temperature = temperature},
                  on_device(uniform, at::kDouble))
        .cpu();
  }
};
INSTANTIATE_TEST_SUITE_P(, SamplingTest, KernelTest::everywhere(), KernelTest::name);

TEST_P(SamplingTest, InvertsTheCumulativeDistribution) {
  constexpr int64_t kRows = kRowsSampledAtOnce + 6;
  for (const auto& [vocabulary, width] :
       std::vector<std::pair<int64_t, int64_t>>{{3, 64}, {1031, 1031}, {20011, 20032}}) {
    const at::Tensor logits = exact({kRows, width}, 2).detach();
    logits.slice(1, vocabulary).fill_(NAN);
    logits.select(1, 0).fill_(-INFINITY);
    const at::Tensor uniform = at::rand({kRows}, at::kDouble);
    uniform[0] = 0;
    uniform[1] = 1 - 0x1p-40;
    const at::Tensor tokens = draw(logits, vocabulary, 0.7, uniform).unsqueeze(1);

    const at::Tensor probabilities = logits.slice(1, 0, vocabulary).div(0.7).softmax(1);
    const at::Tensor own = probabilities.gather(1, tokens).squeeze(1);
    const at::Tensor end = probabilities.cumsum(1).gather(1, tokens).squeeze(1);
    constexpr double kRounding = 0x1p-19;  // of fp32 exponentials
    EXPECT_GT(own.min().item<double>(), 0);
    EXPECT_LT(uniform.sub(end).max().item<double>(), kRounding);
    EXPECT_LT(end.sub(own).sub(uniform).max().item<double>(), kRounding);
  }
}

TEST_P(SamplingTest, TakesTheFirstOfTheLikeliestAndNothingFromBrokenLogits) {
  const at::Tensor logits = exact({4, 20032}).detach();
  logits.slice(1, 20011).fill_(50);
  logits[0][20010] = 9;
  for (const int64_t token : {8300, 9000, 16400}) logits[1][token] = 9;
  logits[2][5] = NAN;
  logits[3][12000] = INFINITY;
  const at::Tensor uniform = at::rand({4}, at::kDouble);
  EXPECT_EQ(download<int32_t>(draw(logits, 20011, 0, uniform)),
            (std::vector<int32_t>{20010, 8300, kNoToken, kNoToken}));
  EXPECT_TRUE(draw(logits, 20011, 1, uniform).slice(0, 2).eq(kNoToken).all().item<bool>());
}

}  // namespace
}  // namespace sluice::kernels
