#include "src/checkpoint/write_behind.h"

#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "sluice/core/error.h"
#include "sluice/core/random.h"
#include "tests/support/scratch.h"

namespace sluice::checkpoint {
namespace {

constexpr int64_t kLeast = WriteBehindFile::kLeastStagingBytes;
constexpr int64_t kPiece = 700'001;

std::string random_bytes(int64_t count) {
  std::string bytes(count, 0);
  for (int64_t i = 0; i < count; ++i) bytes[i] = static_cast<char>(RandomKey(count).bits(i));
  return bytes;
}

// As lanes do: each takes the next piece.
std::vector<std::jthread> fill(WriteBehindFile& file, std::string& content,
                               std::atomic<int64_t>& next) {
  std::vector<std::jthread> threads(5);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t at = next.fetch_add(kPiece); at < std::ssize(content);
           at = next.fetch_add(kPiece)) {
        file.put(at, {&content[at], std::min(kPiece, std::ssize(content) - at)});
      }
    });
  }
  return threads;
}

TEST(WriteBehindTest, WritesEveryByteThroughARingOfAnySize) {
  const ScratchFolder folder;
  for (const int64_t bytes : {int64_t{1}, kLeast, (3 * kLeast) + 1234}) {
    for (const int64_t staging : {int64_t{0}, kLeast + 99'999, kGiB}) {
      std::string content = random_bytes(bytes);
      WriteBehindFile file(folder.path() / "file", bytes, staging);
      std::atomic<int64_t> next = 0;
      const std::vector<std::jthread> threads = fill(file, content, next);
      EXPECT_EQ(file.write(nullptr), Checksum::of(content));
      EXPECT_TRUE(read_file(folder.path() / "file", kGiB) == content) << bytes << ", " << staging;
    }
  }
}

TEST(WriteBehindTest, TakesAllBeforeAnyIsWrittenIfItHasTheRoom) {
  const ScratchFolder folder;
  std::string content = random_bytes(3 * kLeast);
  WriteBehindFile file(folder.path() / "file", std::ssize(content), std::ssize(content));
  file.put(0, {content.data(), std::ssize(content)});
  EXPECT_EQ(file.write(nullptr), Checksum::of(content));
}

TEST(WriteBehindTest, AFailureOnEitherSideReleasesTheOther) {
  const ScratchFolder folder;
  std::string content = random_bytes(3 * kLeast);
  WriteBehindFile failing(folder.path() / "file", std::ssize(content), 0);
  std::atomic<int64_t> next = 0;
  const std::vector<std::jthread> threads = fill(failing, content, next);
  EXPECT_THROW(failing.write([](int64_t) { throw Error("the disk is gone"); }), Error);

  WriteBehindFile starved(folder.path() / "other", std::ssize(content), 0);
  const std::jthread filler(
      [&] { starved.fail(std::make_exception_ptr(Error("the GPU is gone"))); });
  EXPECT_THROW(starved.write(nullptr), Error);
}

}  // namespace
}  // namespace sluice::checkpoint
