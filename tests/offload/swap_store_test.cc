#include "sluice/offload/swap_store.h"

#include <sys/stat.h>

#include <gmock/gmock.h>

#include "tests/offload/swapping.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

constexpr int64_t kStripe = SwapStore::kStripeBytes;

class SwapStoreTest : public ::testing::TestWithParam<int> {
 protected:
  static IoFeatures features() {
    return {.io_uring = (GetParam() & 1) != 0,
            .registered_buffers = (GetParam() & 2) != 0,
            .direct = (GetParam() & 4) != 0};
  }
  std::string folder(const char* name) const { return scratch_.path() / name; }

 private:
  ScratchFolder scratch_;
};
INSTANTIATE_TEST_SUITE_P(EveryIoFeatures, SwapStoreTest, ::testing::Range(0, 8));

TEST_P(SwapStoreTest, StartsZeroedAndKeepsWhatIsWrittenAcrossStripes) {
  for (const std::vector<std::string>& folders :
       {std::vector{folder("a")}, std::vector{folder("a"), folder("b"), folder("c")}}) {
    SwapStore store(folders, (4 * kStripe) + 5, features());
    Swapper swapper(store);
    Bytes expected(store.extent().bytes(), 0);
    EXPECT_TRUE(swapper.read(store.extent()) == expected);
    for (const auto& [first, count] :
         {std::pair{kStripe - kPageBytes, (2 * kStripe) + 8192}, std::pair{kPageBytes, kPageBytes},
          std::pair{4 * kStripe, int64_t{5}}}) {
      const Bytes bytes = random_bytes(count, first);
      swapper.write(store.extent().slice(first, count), bytes);
      expected.replace(first, count, bytes);
    }
    EXPECT_TRUE(swapper.read(store.extent()) == expected);
  }
}

TEST_P(SwapStoreTest, DealsStripesToTheFoldersInTurn) {
  SwapStore store({folder("a"), folder("b")}, 4 * kStripe, features());
  const Bytes bytes = random_bytes(4 * kStripe, 1);
  Swapper(store).write(store.extent(), bytes);
  const auto stripe = [&](int index) { return bytes.substr(index * kStripe, kStripe); };
  EXPECT_TRUE(read_file(open_file_in(folder("a")), kGiB) == stripe(0) + stripe(2));
  EXPECT_TRUE(read_file(open_file_in(folder("b")), kGiB) == stripe(1) + stripe(3));
}

TEST_P(SwapStoreTest, KeepsWhatIsWrittenWithAnyRequestSizeAndDepth) {
  for (const auto& [request_bytes, depth] : {std::pair{3 * kPageBytes, 1}, {2 * kStripe, 64}}) {
    IoFeatures tuned = features();
    tuned.request_bytes = request_bytes;
    tuned.queue_depth = depth;
    for (const auto& folders : {std::vector{folder("a")}, {folder("a"), folder("b")}}) {
      SwapStore store(folders, 3 * kStripe, tuned);
      const Bytes bytes = random_bytes(3 * kStripe, depth);
      Swapper(store).write(store.extent(), bytes);
      EXPECT_TRUE(Swapper(store).read(store.extent()) == bytes);
      const Bytes first_file =
          folders.size() == 1 ? bytes : bytes.substr(0, kStripe) + bytes.substr(2 * kStripe);
      EXPECT_TRUE(read_file(open_file_in(folder("a")), kGiB) == first_file);
    }
  }
}

TEST_P(SwapStoreTest, HasPrivateNamelessFilesWithTheirSpaceReserved) {
  {
    const SwapStore store({folder("a")}, 3 * kStripe, features());
    const std::filesystem::path file = open_file_in(folder("a"));
    struct stat status{};
    ASSERT_EQ(stat(file.c_str(), &status), 0);
    EXPECT_EQ(status.st_mode & ALLPERMS, 0600U);
    EXPECT_EQ(status.st_nlink, 0U);
    EXPECT_GE(status.st_blocks * 512, 3 * kStripe);
    EXPECT_EQ((fcntl(std::stoi(file.filename()), F_GETFL) & O_DIRECT) != 0, store.is_direct());
    EXPECT_TRUE(std::filesystem::is_empty(folder("a")));
  }
  EXPECT_EQ(open_file_in(folder("a")), "");
}

TEST_P(SwapStoreTest, DoesNotCollideWithAnotherInTheSameFolder) {
  SwapStore first({folder("a")}, kPageBytes, features());
  SwapStore second({folder("a")}, kPageBytes, features());
  EXPECT_TRUE(round_trips(first));
  EXPECT_TRUE(Swapper(second).read(second.extent()) == Bytes(kPageBytes, 0));
}

TEST_P(SwapStoreTest, NamesTheFolderAndTheCauseOfAFailureAndGoesOn) {
  SwapStore store({folder("good"), folder("bad")}, 4 * kStripe, features());
  Swapper swapper(store);
  std::filesystem::resize_file(open_file_in(folder("bad")), kStripe / 2);
  EXPECT_THAT([&] { swapper.read(store.extent()); },
              throws<Error>("cannot read", folder("bad"), "ends early"));
  fill_disk_under(folder("bad"));
  const Bytes bytes = random_bytes(4 * kStripe, 1);
  EXPECT_THAT([&] { swapper.write(store.extent(), bytes); },
              throws<Error>("cannot write", folder("bad"), "No space left on device"));
  EXPECT_TRUE(swapper.read(store.extent().slice(0, kStripe)) == bytes.substr(0, kStripe));
}

TEST(SwapFolderTest, MustBeAFolder) {
  const ScratchFolder scratch;
  const std::string file = scratch.write("file", "");
  EXPECT_THAT([&] { SwapStore({file}, kStripe); }, throws<InputError>(file));
}

}  // namespace
}  // namespace sluice
