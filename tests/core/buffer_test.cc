#include "sluice/core/buffer.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

#include "sluice/core/numeric.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(BufferTest, SlicesAndViewsStayInside) {
  std::vector<float> values(10);
  const Buffer buffer = buffer_of(values);
  EXPECT_THAT(buffer.slice(3, 7), FieldsAre(&values[3], 7, DType::kFp32));
  EXPECT_THAT(buffer.view(DType::kBf16, 16, 8), FieldsAre(&values[2], 16, DType::kBf16));
  EXPECT_TRUE(buffer.slice(10, 0).empty());
  EXPECT_THAT([&] { buffer.slice(3, 8); }, throws<Error>("overrun 40 bytes"));
  EXPECT_THAT([&] { buffer.slice(-1, 2); }, throws<Error>("overrun"));
  EXPECT_THAT([&] { buffer.slice(2, -1); }, throws<Error>("overrun"));
  EXPECT_THAT([&] { buffer.view(DType::kFp64, 5, 1); }, throws<Error>("overrun"));
}

// A 16-bit IEEE format, decoded by its definition.
struct Format {
  DType dtype;
  int fraction_bits;

  uint16_t infinity() const { return static_cast<uint16_t>(0x8000 - (1 << fraction_bits)); }

  // Of a finite value; for infinity(), the next step above the largest one.
  double magnitude(uint16_t bits) const {
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    const int leading_one = exponent == 0 ? 0 : 1 << fraction_bits;
    return std::ldexp(leading_one + fraction, std::max(exponent, 1) - bias - fraction_bits);
  }

  friend std::ostream& operator<<(std::ostream& out, const Format& format) {
    return out << name_of(format.dtype);
  }
};

class ConvertHalfTest : public testing::TestWithParam<Format> {
 protected:
  static std::vector<float> widened(std::vector<uint16_t> halves) {
    std::vector<float> values(halves.size());
    convert(buffer_of(values), buffer_of(halves, GetParam().dtype));
    return values;
  }

  static std::vector<uint16_t> rounded(std::vector<float> values) {
    std::vector<uint16_t> halves(values.size());
    convert(buffer_of(halves, GetParam().dtype), buffer_of(values));
    return halves;
  }
};

INSTANTIATE_TEST_SUITE_P(, ConvertHalfTest,
                         testing::Values(Format{DType::kBf16, 7}, Format{DType::kFp16, 10}),
                         testing::PrintToStringParamName());

TEST_P(ConvertHalfTest, WidensEveryValueExactlyAndBack) {
  std::vector<uint16_t> all(65536);
  std::iota(all.begin(), all.end(), uint16_t{0});
  const std::vector<float> values = widened(all);
  const std::vector<uint16_t> back = rounded(values);
  const uint16_t infinity = GetParam().infinity();
  for (const uint16_t bits : all) {
    if ((bits & 0x7FFF) > infinity) {
      ASSERT_TRUE(std::isnan(values[bits]) && (back[bits] & 0x7FFF) > infinity) << bits;
      continue;
    }
    const double expected = (bits & 0x7FFF) == infinity ? HUGE_VAL : GetParam().magnitude(bits);
    ASSERT_EQ(std::abs(values[bits]), expected) << bits;
    ASSERT_EQ(std::signbit(values[bits]), bits >= 0x8000) << bits;
    ASSERT_EQ(back[bits], bits);
  }
}

TEST_P(ConvertHalfTest, RoundsBetweenAllNeighborsToNearestEven) {
  const Format& format = GetParam();
  for (uint16_t low = 0; low < format.infinity(); ++low) {
    const auto high = static_cast<uint16_t>(low + 1);
    const int even = low % 2 == 0 ? low : high;
    const auto tie = static_cast<float>((format.magnitude(low) + format.magnitude(high)) / 2);
    ASSERT_THAT(rounded({std::nextafter(tie, 0.0F), tie, std::nextafter(tie, HUGE_VALF), -tie}),
                ElementsAre(low, even, high, even + 0x8000));
  }
}

TEST_P(ConvertHalfTest, KeepsTheLargestFloatAndTheSlightestNanApart) {
  const float slightest_nan = from_bits<float>(0x7F800001U);
  EXPECT_THAT(widened(rounded({std::numeric_limits<float>::max(), slightest_nan})),
              ElementsAre(HUGE_VALF, testing::IsNan()));
}

TEST(ConvertTest, GoesBetweenTheHalvesFromUnalignedMemory) {
  const std::array<uint16_t, 2> fp16{0x3C00, 0xC100};  // 1 and -2.5
  std::array<char, 5> bytes{};
  std::memcpy(&bytes[1], fp16.data(), sizeof(fp16));
  std::vector<uint16_t> bf16(2);
  convert(buffer_of(bf16), {&bytes[1], 2, DType::kFp16});
  EXPECT_THAT(bf16, ElementsAre(0x3F80, 0xC020));
}

TEST(ConvertTest, RefusesOtherTypesAndLengths) {
  std::vector<float> floats(2);
  std::vector<float> longer(3);
  std::vector<int32_t> integers(2);
  EXPECT_THAT([&] { convert(buffer_of(floats), buffer_of(integers)); },
              throws<Error>("from int32"));
  EXPECT_THAT([&] { convert(buffer_of(integers), buffer_of(floats)); }, throws<Error>("to int32"));
  EXPECT_THAT([&] { convert(buffer_of(floats), buffer_of(longer)); }, throws<Error>("3 elements"));
}

}  // namespace
}  // namespace sluice
