#include "src/formats/token_file.h"

#include <numeric>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "sluice/core/numeric.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::formats {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

std::string little_endian(int64_t value, size_t bytes) {
  return {from_bits<std::array<char, 8>>(value).data(), bytes};
}

std::string u16(int64_t value) { return little_endian(value, 2); }
std::string i32(int64_t value) { return little_endian(value, 4); }
std::string i64(int64_t value) { return little_endian(value, 8); }

// Both versions are spelled out from docs/formats.md. Every later one must still read these bytes.
std::string version_1() {
  return str("SLUICETK", i32(1), i32(2), i64(300), i64(2), i64(82), std::string(24, '\0'),  //
             u16(7), u16(8), u16(299),                                                      //
             u16(1), u16(2), i32(-100), i32(2),                                             //
             i64(64), i64(3), i64(0), i32(0), i32(0),                                       //
             i64(70), i64(2), i64(5), i32(1), i32(2));
}

std::string version_2() {
  const auto hash = [](const std::string& bytes, uint64_t seed = 0) {
    return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
  };
  const auto digest = [&](const std::string& ids) { return i64(from_bits<int64_t>(hash(ids))); };
  const std::string text = str(u16(7), u16(8), u16(299));
  const std::string chat = str(u16(1), u16(2));
  const std::string header =
      str("SLUICETK", i32(2), i32(2), i64(300), i64(2), i64(82), i64(2), i64(5));
  const std::string body = str(text, chat, i32(-100), i32(2),                                  //
                               i64(64), i64(3), i64(0), i32(0), u16(0), u16(0), digest(text),  //
                               i64(70), i64(2), i64(5), i32(1), u16(2), u16(1), digest(chat),  //
                               "{}", "gone\n");
  return header + i64(from_bits<int64_t>(hash(header, hash(body)))) + body;
}

class TokenFileTest : public ::testing::Test {
 protected:
  auto opening(const std::string& content) {
    return [file = scratch.write("tokens", content)] { TokenFile{file}; };
  }
  static std::string with_byte(size_t at, char value) {
    return version_1().replace(at, 1, 1, value);
  }

  ScratchFolder scratch;
  std::filesystem::path path = scratch.path() / "tokens";
};

TEST_F(TokenFileTest, WritesTheDocumentedLayout) {
  TokenFileWriter writer(path, 300);
  writer.append(Ids{7, 8});
  writer.append(Ids{299});
  writer.end_record(RecordKind::kText, {});
  writer.end_record(RecordKind::kText, {});  // empty, and so left out
  writer.append(Ids{1, 2});
  writer.end_record(RecordKind::kLabelled, {.file = 1, .line = 5}, Ids{kUntrained, 2},
                    Link::kSameRecord);
  writer.append_dropped("gone\n");
  writer.finish("{}");
  EXPECT_EQ(read_file(path, kKiB), version_2());
  EXPECT_EQ(TokenFile(path).dropped(), "gone\n");
}

TEST_F(TokenFileTest, NoticesADamagedBitAnywhere) {
  TokenFile(scratch.write("tokens", version_2())).verify();
  for (size_t at = 0; at < version_2().size(); ++at) {
    std::string damaged = version_2();
    ++damaged[at];
    EXPECT_THAT([&] { TokenFile(scratch.write("tokens", damaged)).verify(); },
                throws<InputError>("token file"));
  }
}

// Sluice 0.1.0 made it from a text, two records of ids, an empty record and nine more.
TEST_F(TokenFileTest, OpensAFileOfTheFirstRelease) {
  const TokenFile file(FIXTURES "/version-1.tokens");
  file.verify();
  std::vector<Ids> labels;
  for (int64_t i = 0; i < file.records(); ++i) {
    file.read_labels(i, 0, labels.emplace_back(file.record(i).tokens));
  }
  std::vector<Ids> expected{{'a', 'b'}, {7, 299}, {kUntrained, 2}};
  expected.resize(12, {'c'});
  EXPECT_EQ(labels, expected);
  EXPECT_EQ(file.record(11).origin.file, 2);
  EXPECT_EQ(file.record(11).origin.line, 10);
  EXPECT_EQ(file.digest(10), file.digest(11));
  EXPECT_NE(file.digest(0), file.digest(1));
  EXPECT_THAT(file.encode_stats(), ::testing::HasSubstr(R"("first_dropped":[2,1,"has no text"])"));
}

TEST_F(TokenFileTest, ReadsVersion1) {
  const TokenFile file(scratch.write("tokens", version_1()));
  ASSERT_EQ(file.records(), 2);
  EXPECT_EQ(file.record(1).kind, RecordKind::kLabelled);
  EXPECT_EQ(file.record(1).origin.line, 5);
  Ids two(2);
  file.read_labels(0, 1, two);
  EXPECT_THAT(two, ElementsAre(8, 299));
  file.read_labels(1, 0, two);
  EXPECT_THAT(two, ElementsAre(kUntrained, 2));
  EXPECT_THAT([&] { file.read_ids(1, 1, two); }, throws<Error>("overrun"));
}

TEST_F(TokenFileTest, KeepsEncodeStatsBehindTheIndex) {
  TokenFileWriter(path, 300).finish("stats");
  EXPECT_EQ(TokenFile(path).encode_stats(), "stats");
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_THAT([&] { TokenFile{path}; }, throws<InputError>("truncated"));
}

TEST_F(TokenFileTest, HoldsWideIdsAndMoreThanItsBuffers) {
  constexpr int32_t kRecords = 70'000;
  TokenFileWriter writer(path, kRecords + 5);
  Ids ids(5);
  for (int32_t i = 0; i < kRecords; ++i) {
    std::iota(ids.begin(), ids.end(), i);
    writer.append(ids);
    writer.end_record(RecordKind::kTokens, {.line = i + 1});
  }
  writer.finish();

  const TokenFile file(path);
  ASSERT_EQ(file.records(), kRecords);
  for (int32_t i = 0; i < kRecords; ++i) {
    file.read_ids(i, 0, ids);
    ASSERT_THAT(ids, ElementsAre(i, i + 1, i + 2, i + 3, i + 4));
  }
}

TEST_F(TokenFileTest, RefusesEveryTruncation) {
  for (const std::string& whole : {version_1(), version_2()}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_THAT(opening(whole.substr(0, size)), throws<InputError>("token file"));
    }
  }
}

TEST_F(TokenFileTest, RefusesWhatItDoesNotKnow) {
  EXPECT_THAT(opening(with_byte(8, 3)), throws<InputError>("version 3"));
  EXPECT_THAT(opening(with_byte(82 + 28, 9)), throws<InputError>("kind 9"));
}

TEST_F(TokenFileTest, NeverReturnsDamagedIds) {
  EXPECT_THAT(opening(with_byte(82 + 8, 10)), throws<InputError>("outside the data"));
  const TokenFile file(scratch.write("tokens", with_byte(65, 2)));
  Ids one(1);
  EXPECT_THAT([&] { file.read_ids(0, 0, one); }, throws<InputError>("damaged"));
}

}  // namespace
}  // namespace sluice::formats
