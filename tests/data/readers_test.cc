#include "src/data/sources/readers.h"

#include <gmock/gmock.h>

#include "sluice/core/text.h"
#include "tests/support/scratch.h"

namespace sluice::data {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> lines_of(const std::string& content) {
  const ScratchFolder scratch;
  ByteReader reader(scratch.write("text", content));
  std::vector<std::string> lines;
  for (std::string line; reader.next_line(line);) {
    lines.resize(reader.line_number());  // blank ones are passed over, and counted
    lines.back() = line;
  }
  return lines;
}

TEST(ByteReaderTest, ReadsEverySystemsLines) {
  EXPECT_THAT(lines_of(str("\uFEFF", "a\r\n\r\nb\rc\nd")), ElementsAre("a", "", "b", "c", "d"));
  EXPECT_THAT(lines_of("\uFEFF"), ElementsAre());
}

TEST(ByteReaderTest, ALineEndMayStraddleBlocks) {
  const std::string first((2 * ByteReader::kBlockBytes) - 1, 'a');
  EXPECT_THAT(lines_of(first + "\r\n"), ElementsAre(first));
  EXPECT_THAT(lines_of(first + "\r\nb"), ElementsAre(first, "b"));
}

}  // namespace
}  // namespace sluice::data
