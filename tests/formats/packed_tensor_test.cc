// tests/e2e holds the values to those of each format's own library.
#include "src/formats/packed_tensor.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "sluice/core/text.h"

namespace sluice::formats {
namespace {

Buffer over(std::vector<float>& values) {
  return {values.data(), std::ssize(values), DType::kFp32};
}

// Ranks and threads each take some range, which must not show in the values.
TEST(PackedTensorTest, AnyRangeIsThatRangeOfTheWhole) {
  const std::vector<int64_t> shape{3, 200, 256};  // FP8's last band is short
  std::mt19937_64 random(0);
  std::vector<float> exact(shape[0] * shape[1] * shape[2]);
  std::ranges::generate(exact, [&] { return std::normal_distribution<float>()(random); });
  for (const Packing packing : {Packing::kNf4, Packing::kFp8, Packing::kMxfp4}) {
    const PackedTensor tensor =
        PackedTensor::rounding(packing, shape, [&](int64_t first, Buffer to) {
          std::copy_n(exact.begin() + first, to.elements, to.as<float>());
        });
    const Expander expander;
    std::vector<float> whole(exact.size());
    expander.read(tensor, 0, over(whole));
    for (int trial = 0; trial < 40; ++trial) {
      const auto first = static_cast<int64_t>(random() % whole.size());
      std::vector<float> part(1 + (random() % (trial % 2 == 0 ? 1 : whole.size() - first)));
      expander.read(tensor, first, over(part));
      ASSERT_TRUE(std::equal(part.begin(), part.end(), whole.begin() + first))
          << name_of(packing) << ": " << part.size() << " from " << first;
    }
  }
}

TEST(PackedTensorTest, EveryCodeSurvivesPacking) {
  for (const Packing packing : {Packing::kNf4, Packing::kFp8, Packing::kMxfp4}) {
    const int codes = packing == Packing::kFp8 ? 127 : 16;
    std::vector<float> values(kBlockValues);
    for (int i = 0; i < kBlockValues; ++i) values[i] = 8 * code_table(packing)[i % codes];
    std::vector<std::byte> block(block_bytes(packing));
    std::vector<float> again(kBlockValues);
    pack(packing, over(values), kBlockValues, {block.data(), std::ssize(block)});
    expand(packing, {block.data(), std::ssize(block)}, over(again));
    for (int i = 0; i < kBlockValues; ++i) EXPECT_FLOAT_EQ(again[i], values[i]) << name_of(packing);
  }
}

}  // namespace
}  // namespace sluice::formats
