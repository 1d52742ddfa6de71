#include "sluice/core/file.h"

#include <sys/stat.h>

#include <fstream>
#include <thread>
#include <utility>

#include <gmock/gmock.h>

#include "sluice/core/error.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Mode = File::Mode;

std::string read_at(const File& file, int64_t offset, int64_t bytes) {
  std::string text(bytes, '?');
  file.read(offset, {text.data(), bytes});
  return text;
}

class FileTest : public testing::Test {
 protected:
  ScratchFolder folder;
  fs::path digits = folder.write("digits", "0123456789");
};

TEST_F(FileTest, UpdateKeepsTheContentAndReplaceDropsIt) {
  File(digits, Mode::kUpdate).write(8, "abc");
  EXPECT_EQ(read_at(File(digits, Mode::kRead), 6, 5), "67abc");
  EXPECT_EQ(File(digits, Mode::kReplace).size(), 0);
}

TEST_F(FileTest, StaysOpenWhenMoved) {
  File file(folder.write("other", ""), Mode::kRead);
  {
    File first(digits, Mode::kRead);
    File second(std::move(first));
    file = std::move(second);
  }
  EXPECT_EQ(file.path(), digits);
  EXPECT_EQ(read_at(file, 0, 2), "01");
}

TEST_F(FileTest, FailuresNameThePathAndTheCause) {
  const fs::path absent = folder.path() / "no/such";
  EXPECT_THAT([&] { return File(absent, Mode::kRead); },
              throws<InputError>("no/such", "No such file"));
  EXPECT_THAT([&] { return File(absent, Mode::kReplace); }, throws<Error>("cannot write"));
  EXPECT_THAT([&] { File(digits, Mode::kRead).write(0, "x"); }, throws<Error>("cannot write"));
  EXPECT_THAT([&] { read_file(folder.path(), 10); }, throws<InputError>("Is a directory"));
  EXPECT_THAT([&] { read_at(File(digits, Mode::kRead), 8, 3); },
              throws<InputError>("digits", "truncated", "10 bytes, and 11"));
}

TEST_F(FileTest, ReadsAWholeFileUpToALimit) {
  EXPECT_EQ(read_file(digits, 10), "0123456789");
  EXPECT_THAT([&] { read_file(digits, 9); }, throws<InputError>("limit of 9 B"));
}

TEST_F(FileTest, ReadsAWholePipe) {
  const fs::path pipe = folder.path() / "pipe";
  const std::string text(200'000, 'x');
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const std::jthread writer([&] { std::ofstream(pipe) << text; });
  EXPECT_TRUE(read_file(pipe, std::ssize(text)) == text);
}

TEST_F(FileTest, ReplacingLeavesReadersTheOldContentAndNoLitter) {
  const File reader(digits, Mode::kRead);
  replace_file(digits, "new");
  EXPECT_EQ(read_at(reader, 0, 10), "0123456789");
  EXPECT_EQ(read_file(digits, 10), "new");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(FileTest, AnUnnamedFileNeverShowsInItsFolder) {
  const File file = File::unnamed_in(folder.path() / "swap");
  file.write(0, "secret");
  EXPECT_EQ(read_at(file, 0, 6), "secret");
  EXPECT_TRUE(fs::is_empty(folder.path() / "swap"));
  EXPECT_THAT([&] { File::unnamed_in(digits / "swap"); }, throws<InputError>("digits"));
}

TEST_F(FileTest, MeasuresTheDiskOfAFolderThatIsYetToBeMade) {
  EXPECT_EQ(nearest_existing(folder.path() / "a/b"), folder.path());
  EXPECT_GT(free_disk_bytes(folder.path() / "a/b"), 0);
}

}  // namespace
}  // namespace sluice
