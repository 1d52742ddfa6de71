#include "sluice/train/reward.h"

#include <utility>
#include <vector>

#include <gtest/gtest.h>

namespace sluice {
namespace {

TEST(RewardTest, EqualNumbersAreSpelledAlike) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"3 + 4 = 7\n#### 1,200", "1200"},
      {"It costs $1200.00.", "1200"},
      {"1,234,567.50", "1234567.5"},
      {"1,2,3", "3"},
      {"1234,567", "567"},
      {"12,3456", "3456"},
      {"a loss of -$5", "-5"},
      {"pages 10-15", "15"},
      {"x = -.50", "-0.5"},
      {"the end.5", "5"},
      {"-0.0", "0"},
      {"007", "7"},
      {"\u22125", "-5"},
      {"7\u22125", "5"},
      {"3/5", "3/5"},
      {"\\frac{3}{5}", "3/5"},
      {"-\\frac{3}{5}", "-3/5"},
      {"$-\\dfrac{3}{5}$", "-3/5"},
      {"$\\frac{-3}{5}$", "-3/5"},
      {"1-\\tfrac{3}{5}", "3/5"},
      {"-\\$5", "-5"},
      {"\\boxed{1{,}200}", "1200"},
      {"1,\\!200,\\!000", "1200000"},
      {"1\\,200", "1200"},
      {"1\\,20", "20"},
      {"48/2 = 24", "24"},
      {"2^{-5}", "2^-5"},
      {"at 10:05", "10:5"},
      {"1E-05", "1e-5"},
      {"5eggs", "5"},
      {"\\boxed{72}", "72"},
      {"123456789012345678901", "123456789012345678901"}};
  for (const auto& [text, number] : cases) EXPECT_EQ(final_number(text), number) << text;
  for (const char* text : {"", "-", ".", "none, 水"}) EXPECT_EQ(final_number(text), std::nullopt);
}

}  // namespace
}  // namespace sluice
