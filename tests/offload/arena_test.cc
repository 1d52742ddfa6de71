#include "sluice/offload/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <span>

#include <gmock/gmock.h>

#include "tests/support/devices.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using ::testing::Each;

class ArenaTest : public DeviceTest {};
SLUICE_ON_EVERY_DEVICE(ArenaTest);

TEST_P(ArenaTest, IsZeroedAndExactlyAsLargeAsAsked) {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    for (const int64_t bytes : {int64_t{0}, int64_t{1}, kPageBytes + 1, (5 * kMiB) + 3}) {
      const Arena arena(device(), tier, bytes, /*threads=*/3);
      EXPECT_EQ(arena.extent().tier(), tier);
      EXPECT_EQ(download<uint8_t>(arena.extent().memory()), std::vector<uint8_t>(bytes));
    }
  }
}

TEST_P(ArenaTest, HasAllItsHostPagesFromTheStart) {
  constexpr int64_t kBytes = (7 * kMiB) + 1;
  const Arena arena(device(), Tier::kHost, kBytes, /*threads=*/3);
  std::vector<uint8_t> resident(ceil_div(kBytes, sysconf(_SC_PAGESIZE)));
  ASSERT_EQ(mincore(arena.extent().memory().data, kBytes, resident.data()), 0);  // needs alignment
  EXPECT_THAT(resident, Each(1));
}

TEST_P(ArenaTest, IsPinnedInPiecesThatNoCopyCrosses) {
  const std::vector<int64_t> seams{0, kMiB, 2 * kMiB, 3 * kMiB, 9 * kMiB, 10 * kMiB, 11 * kMiB};
  const Arena host(device(), Tier::kHost, seams.back(), 1, seams, /*max_pinned=*/2 * kMiB);
  const Arena other(device(), Tier::kDevice, seams.back());
  const std::unique_ptr<Stream> stream = device().make_stream("copies");
  stream->fill(other.extent().memory(), 7);
  for (size_t i = 1; i < seams.size(); ++i) {
    const auto part_of = [&](const Arena& arena) {
      return arena.extent().memory().slice(seams[i - 1], seams[i] - seams[i - 1]);
    };
    stream->copy(part_of(host), part_of(other));
  }
  stream->synchronize();
  EXPECT_EQ(std::ranges::count(std::span(host.extent().memory().as<char>(), seams.back()), 7),
            seams.back());
}

TEST(ExtentTest, ViewsOfTheDiskAreCheckedAndAreNotMemory) {
  const Extent floats = Extent::on_disk(kPageBytes, DType::kByte, 100).view(DType::kFp32, 20, 8);
  EXPECT_EQ(floats.slice(5, 15).disk_offset(), kPageBytes + 28);
  EXPECT_EQ(floats.slice(5, 15).bytes(), 60);
  EXPECT_THAT([&] { floats.slice(5, 16); }, throws<Error>("overruns"));
  EXPECT_THAT([&] { floats.memory(); }, throws<Error>("used as memory"));
}

}  // namespace
}  // namespace sluice
