#include "sluice/offload/io_queue.h"

#include <cerrno>
#include <fstream>

#include <gmock/gmock.h>

#include "tests/offload/swapping.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

Buffer buffer_of(Bytes& bytes) { return {bytes.data(), std::ssize(bytes)}; }

TEST(IoRequestTest, KeepsWhatRemainsAndNamesWhatFailed) {
  const ScratchFolder folder;
  const File file = File::unnamed_in(folder.path());
  Bytes bytes(100, 0);
  IoRequest request{IoRequest::kWrite, &file, 1000, buffer_of(bytes)};
  for (const int result : {30, -EINTR, -EAGAIN, 10}) request.advance(result);
  EXPECT_EQ(request.offset, 1040);
  EXPECT_EQ(request.memory.data, &bytes[40]);
  EXPECT_EQ(request.memory.bytes(), 60);
  EXPECT_THAT([&] { request.advance(-EIO); },
              throws<Error>("cannot write", folder.path(), "Input/output error"));
}

class IoQueueTest : public ::testing::TestWithParam<IoMethod> {
 protected:
  void SetUp() override {
    const bool ring = GetParam() == IoMethod::kIoUring;
    if (const auto obstacle = io_uring_obstacle(); ring && obstacle) GTEST_SKIP() << *obstacle;
    queue = ring ? make_uring_queue({}, /*depth=*/32).queue : make_blocking_queue();
  }

  std::unique_ptr<IoQueue> queue;
};
INSTANTIATE_TEST_SUITE_P(, IoQueueTest, ::testing::Values(IoMethod::kIoUring, IoMethod::kThreads),
                         [](const auto& it) { return std::string(name_of(it.param)); });

// The kernel hands this file out about a page at a time, however much is asked for.
TEST_P(IoQueueTest, CompletesShortTransfers) {
  constexpr const char* kPath = "/proc/kallsyms";
  Bytes expected(64 * kKiB, 0);
  if (!std::ifstream(kPath).read(expected.data(), std::ssize(expected))) {
    GTEST_SKIP() << "cannot read " << kPath;
  }
  const File file(kPath, File::Mode::kRead);
  Bytes bytes(expected.size(), 0);
  if (pread(file.descriptor(), bytes.data(), bytes.size(), 0) == std::ssize(bytes)) {
    GTEST_SKIP() << "reads of " << kPath << " are not short here";
  }
  queue->start({IoRequest::kRead, &file, 0, buffer_of(bytes)});
  queue->finish();
  EXPECT_TRUE(bytes == expected);
}

TEST_P(IoQueueTest, TakesMoreRequestsThanItIsDeep) {
  const ScratchFolder folder;
  const File file = File::unnamed_in(folder.path());
  Bytes written = random_bytes(200 * 100, 1);
  for (int64_t at = 0; at < std::ssize(written); at += 100) {
    queue->start({IoRequest::kWrite, &file, at, buffer_of(written).slice(at, 100)});
  }
  queue->finish();
  Bytes found(written.size(), 0);
  file.read(0, buffer_of(found));
  EXPECT_TRUE(found == written);
}

}  // namespace
}  // namespace sluice
