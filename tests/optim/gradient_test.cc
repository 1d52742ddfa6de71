#include "src/optim/gradient.h"

#include <cmath>
#include <limits>
#include <vector>

#include <gmock/gmock.h>

#include "tests/optim/sites.h"
#include "tests/support/errors.h"

namespace sluice::optim {
namespace {

using Limits = std::numeric_limits<float>;

enum class Way : uint8_t { kAssign, kAdd, kInPlace, kRound };
constexpr std::array kWays{Way::kAssign, Way::kAdd, Way::kInPlace, Way::kRound};

class GradientTest : public SiteTest {
 protected:
  struct Result {
    std::vector<float> sum;
    double squared_norm = 0;
  };

  // Accumulates `count` elements from `first` on, and returns the whole sum.
  Result accumulate(Way way, const std::vector<float>& part, const std::vector<float>& old_sum,
                    int64_t first, int64_t count) {
    const Buffer parts = upload(part);
    Buffer sums = way == Way::kInPlace ? parts : upload(old_sum);
    if (way == Way::kRound) sums = allocate(parts.elements, DType::kBf16);
    const Buffer squared_norm = allocate(1, DType::kFp64);
    accumulate_gradient(
        {parts.slice(first, count), sums.slice(first, count), way == Way::kAdd, squared_norm},
        stream());
    EXPECT_EQ(bits_of(download<float>(parts)), bits_of(part));

    Result result{std::vector<float>(part.size()), download<double>(squared_norm).front()};
    std::vector<uint8_t> stored = download<uint8_t>(sums);
    convert(buffer_of(result.sum), buffer_of(stored, sums.dtype));
    return result;
  }

  void check_against_plain_loop(Way way, int64_t first, int64_t count) {
    const int64_t total = first + count + 5;
    const std::vector<float> part = scattered(RandomKey(1), total, -140, 10);
    const std::vector<float> old_sum = scattered(RandomKey(2), total, -140, 10);
    std::vector<float> expected = way == Way::kInPlace ? part : old_sum;
    if (way == Way::kRound) expected.assign(total, 0);
    long double squared_norm = 0;
    for (int64_t i = first; i < first + count; ++i) {
      expected[i] = way == Way::kAdd ? old_sum[i] + part[i] : part[i];
      if (way == Way::kRound) expected[i] = widen_bf16(round_to_bf16(part[i]));
      squared_norm += double{expected[i]} * expected[i];
    }

    const Result result = accumulate(way, part, old_sum, first, count);
    EXPECT_EQ(bits_of(result.sum), bits_of(expected)) << count << " from " << first;
    // The squares are exact, and each addition rounds by at most half an ulp of the total.
    const auto exact = static_cast<double>(squared_norm);
    EXPECT_NEAR(result.squared_norm, exact, static_cast<double>(count) * 0x1p-53 * exact);
  }
};
SLUICE_ON_EVERY_SITE(GradientTest);

TEST_P(GradientTest, MatchesAPlainLoopAtAnyLengthAndAlignment) {
  for (const Way way : kWays) {
    for (const int64_t first : {0, 1, 4}) {
      for (const int64_t count : {0, 1, 3, 16, 1031}) check_against_plain_loop(way, first, count);
    }
  }
}

TEST_P(GradientTest, CoversMoreElementsThanAGridHasThreads) {
  constexpr int64_t kCount = 5'000'003;
  const std::vector<float> ones(kCount + 1, 1);
  for (const int64_t first : {0, 1}) {
    EXPECT_EQ(accumulate(Way::kAdd, ones, ones, first, kCount).squared_norm, 4.0 * kCount);
  }
}

TEST_P(GradientTest, RoundsEveryKindOfValueAsTheScalarCodeDoes) {
  std::vector<float> part;
  std::vector<float> expected;
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const uint32_t low : {0x0000, 0x7FFF, 0x8000, 0x8001}) {
      part.push_back(from_bits<float>((high << 16U) | low));
      expected.push_back(widen_bf16(round_to_bf16(part.back())));
    }
  }
  EXPECT_EQ(bits_of(accumulate(Way::kRound, part, part, 0, std::ssize(part)).sum),
            bits_of(expected));
}

TEST_P(GradientTest, SquaredNormIsNotFiniteExactlyIfAnElementIsNot) {
  constexpr int64_t kCount = 67;
  const std::vector<float> zeros(kCount);
  const auto finite = [&](Way way, const std::vector<float>& part, const std::vector<float>& sum) {
    return std::isfinite(accumulate(way, part, sum, 0, kCount).squared_norm);
  };
  for (const Way way : kWays) {
    for (const float bad : {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
      for (const int64_t at : {int64_t{0}, kCount - 1}) {
        std::vector<float> part = zeros;
        part[at] = bad;
        EXPECT_FALSE(finite(way, part, zeros)) << bad << " at " << at;
      }
    }
  }
  const std::vector<float> largest(kCount, Limits::max());
  EXPECT_TRUE(finite(Way::kAssign, largest, zeros));
  EXPECT_FALSE(finite(Way::kAdd, largest, largest));
  EXPECT_FALSE(finite(Way::kRound, largest, zeros));  // it rounds up to infinity
}

TEST_P(GradientTest, StreamsAddToOneSquaredNorm) {
  constexpr int kRounds = 500;
  const Buffer part = upload<float>({1, 2, 2});
  const Buffer squared_norm = upload<double>({0.5});
  const auto other = device().make_stream("other");
  for (int i = 0; i < kRounds; ++i) {
    accumulate_gradient({part, part, false, squared_norm}, stream());
    accumulate_gradient({part, part, false, squared_norm}, *other);
  }
  other->synchronize();
  EXPECT_THAT(download<double>(squared_norm), testing::ElementsAre(0.5 + (2 * kRounds * 9)));
}

TEST_P(GradientTest, NeedsNoSquaredNorm) {
  const Buffer sum = upload<float>({1, 2, 3, 4, 5});
  accumulate_gradient({.part = upload<float>({5, 4, 3, 2, 1}), .sum = sum, .add = true}, stream());
  EXPECT_THAT(download<float>(sum), testing::Each(6));
}

TEST_P(GradientTest, RefusesBuffersThatDoNotMatch) {
  const Buffer part = allocate(8, DType::kFp32);
  const auto accumulating = [&](const GradientAccumulation& request) {
    return [this, request] { accumulate_gradient(request, stream()); };
  };
  EXPECT_THAT(accumulating({part, allocate(7, DType::kFp32)}), throws<Error>("8 fp32 into 7 fp32"));
  EXPECT_THAT(accumulating({part, allocate(8, DType::kBf16), true}), throws<Error>("added to"));
  EXPECT_THAT(accumulating({part, part, false, part.slice(0, 1)}), throws<Error>("squared norm"));
}

TEST(ClipScaleTest, FollowsTorch) {
  EXPECT_FLOAT_EQ(clip_scale(4, 1), 1 / 4.000001F);
  EXPECT_LT(clip_scale(1, 1), 1);  // by the 1e-6 that torch adds to the norm
  EXPECT_EQ(clip_scale(0.5F, 1), 1);
  EXPECT_EQ(clip_scale(0, 1), 1);
  EXPECT_EQ(clip_scale(1e9F, 0), 1);
}

}  // namespace
}  // namespace sluice::optim
