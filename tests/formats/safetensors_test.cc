#include "src/formats/safetensors.h"

#include <numeric>

#include "sluice/core/numeric.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::formats {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

std::string file_with(const std::string& header, size_t data_bytes) {
  const auto length = from_bits<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + std::string(data_bytes, '\0');
}

std::string one_tensor(const std::string& shape, const std::string& offsets,
                       const std::string& type = "F32") {
  return str(R"({"w":{"dtype":")", type, R"(","shape":)", shape, R"(,"data_offsets":)", offsets,
             "}}");
}

class SafetensorsTest : public ::testing::Test {
 protected:
  auto opening(const std::string& content) {
    return [file = scratch.write("w.safetensors", content)] { SafetensorsReader{file}; };
  }

  ScratchFolder scratch;
  std::filesystem::path path = scratch.path() / "w.safetensors";
};

TEST_F(SafetensorsTest, ReadsBackRangesWrittenInAnyOrder) {
  std::vector<float> values{1, 2, 3, 4, 5, 6};
  const SafetensorsWriter writer(
      path, {{"odd", DType::kByte, {3}}, {"w", DType::kFp32, {2, 3}}, {"none", DType::kFp32, {0}}},
      {{"format", "pt"}});
  writer.write("w", 4, buffer_of(values).slice(4, 2));
  writer.write("w", 0, buffer_of(values).slice(0, 4));

  const SafetensorsReader reader(path);
  EXPECT_THAT(reader.metadata(), ElementsAre(Pair("format", "pt")));
  EXPECT_THAT(reader.tensors().at("w").shape, ElementsAre(2, 3));
  EXPECT_EQ(reader.tensors().at("w").offset % 4, 0);
  std::vector<float> middle(3);
  reader.read("w", 2, buffer_of(middle));
  EXPECT_THAT(middle, ElementsAre(3, 4, 5));
}

TEST_F(SafetensorsTest, ConvertsTensorsLargerThanItsScratchSpace) {
  std::vector<float> values(600'001);
  std::iota(values.begin(), values.end(), 0.0F);
  SafetensorsWriter(path, {{"w", DType::kBf16, {std::ssize(values)}}}, {})
      .write("w", 0, buffer_of(values));

  std::vector<float> read(values.size() - 1);
  SafetensorsReader(path).read("w", 1, buffer_of(read));
  for (size_t i = 0; i < read.size(); ++i) {
    ASSERT_EQ(read[i], widen_bf16(round_to_bf16(values[i + 1]))) << i;
  }
}

TEST_F(SafetensorsTest, RefusesRangesOutsideATensor) {
  const SafetensorsWriter writer(path, {{"w", DType::kFp32, {2}}}, {});
  std::vector<float> two(2);
  EXPECT_THAT([&] { writer.write("w", 1, buffer_of(two)); }, throws<Error>("overrun w"));
  EXPECT_THAT([&] { SafetensorsReader(path).read("w", -1, buffer_of(two)); },
              throws<Error>("overrun w"));
}

TEST_F(SafetensorsTest, ListsButDoesNotReadAForeignType) {
  const SafetensorsReader reader(
      scratch.write("w", file_with(one_tensor("[2]", "[0,2]", "F8_E4M3"), 2)));
  EXPECT_FALSE(reader.tensors().at("w").dtype);
  std::vector<float> two(2);
  EXPECT_THAT([&] { reader.read("w", 0, buffer_of(two)); }, throws<InputError>("F8_E4M3"));
}

TEST_F(SafetensorsTest, EveryTruncationIsNamed) {
  const std::string whole = file_with(one_tensor("[2]", "[0,8]"), 8);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(opening(whole.substr(0, size)), throws<InputError>("w.safetensors", "truncated"));
  }
}

TEST_F(SafetensorsTest, NamesWhatAnotherKindOfFileIs) {
  EXPECT_THAT(opening("version https://git-lfs.github.com/spec/v1\n"),
              throws<InputError>("Git LFS pointer", "git lfs pull"));
  EXPECT_THAT(opening("PK\x03\x04 and so on"), throws<InputError>("pickle"));
  EXPECT_THAT(opening("<!DOCTYPE html>"), throws<InputError>("does not start with a header"));
}

TEST_F(SafetensorsTest, RefusesHeadersThatDoNotDescribeTheFile) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {std::string(8, '\x7F') + "{}", "the limit is 16"},
      {file_with("{oops", 0), "not a JSON object"},
      {file_with(R"({"w":3})", 0), "lacks a valid"},
      {file_with(R"({"__metadata__":{"a":1}})", 0), "metadata"},
      {file_with(one_tensor("[-2]", "[0,8]"), 8), "lacks a valid"},
      {file_with(one_tensor("[2]", "[8,0]"), 8), "lacks a valid"},
      {file_with(one_tensor("[2]", "[0,18446744073709551615]"), 8), "lacks a valid"},
      {file_with(one_tensor("[4294967296,4294967296]", "[0,0]"), 0), "more than 2^63"},
      {file_with(one_tensor("[3]", "[0,8]"), 8), "need 12"},
      {file_with(one_tensor("[1]", "[4,8]"), 8), "gap"},
      {file_with(one_tensor("[1]", "[0,4]"), 8), "4 bytes follow"},
  };
  for (const auto& [content, cause] : cases) {
    EXPECT_THAT(opening(content), throws<InputError>("w.safetensors", cause));
  }
}

}  // namespace
}  // namespace sluice::formats
