#include "sluice/core/json.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "sluice/core/error.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

std::string normalized(const std::string& text) { return to_text(parse_json(text, "run.json")); }

auto parsing(const std::string& text) {
  return [text] { parse_json(text, "run.json"); };
}

TEST(JsonTest, AcceptsCommentsTrailingCommasAndAByteOrderMark) {
  EXPECT_EQ(
      normalized("\xEF\xBB\xBF{\"z\": [1, 2, /* ] */], // \"\n \"a\": {\"b\": 3,},\n} // end"),
      R"({"z":[1,2],"a":{"b":3}})");
}

TEST(JsonTest, LeavesStringsAlone) {
  const std::string text = R"([",]","// a","/* b","\",}","\\",",]"])";
  EXPECT_EQ(normalized(text), text);
}

TEST(JsonTest, RefusesARepeatedKeyWithinOneObjectOnly) {
  EXPECT_NO_THROW(parsing(R"({"a": {"a": 1, "b": 2}, "b": [{"a": 1}, {"a": 2}]})")());
  EXPECT_THAT(parsing(R"({"a": {"b": 1}, "a": 2})"), throws<InputError>("repeats the key \"a\""));
}

TEST(JsonTest, SaysWhereTheSyntaxBreaks) {
  EXPECT_THAT(parsing("{\"a\": [1,],\n\"b\" 2}"), throws<InputError>("run.json", "line 2"));
  for (const char* bad : {"", "[1,,]", "[,]", "{,}", "[1] 2", "\"open\\", "[1 /* open", "1e999"}) {
    EXPECT_THAT(parsing(bad), throws<InputError>("not valid JSON")) << bad;
  }
  EXPECT_THAT(parsing("\xFF\xFE{"), throws<InputError>("UTF-16"));
}

TEST(JsonTest, LimitsNesting) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_EQ(normalized(nested(64)), nested(64));
  EXPECT_THAT(parsing(nested(100'000)), throws<InputError>("more than 64 deep"));
}

TEST(JsonTest, AFileMustHoldAnObject) {
  const ScratchFolder folder;
  EXPECT_EQ(read_json_object(folder.write("good.json", R"({"a": 1})")).at("a"), 1);
  EXPECT_THAT([&] { read_json_object(folder.write("list.json", "[]")); },
              throws<InputError>("list.json", "array; expected an object"));
}

TEST(JsonTest, WritesUtf8AndReplacesOtherBytes) {
  EXPECT_EQ(to_text("é\xFF"), "\"é\uFFFD\"");
  EXPECT_EQ(to_text(Json::array({1}), 2), "[\n  1\n]");
}

}  // namespace
}  // namespace sluice
