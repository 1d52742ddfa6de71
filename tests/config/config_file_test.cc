#include "src/config/config_file.h"

#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "src/config/other_names.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice::config {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::Optional;

// As text, which tells 1 from 1.0.
std::string yaml_as_json(const std::string& text) {
  return to_text(parse_yaml_config(text, "run.yaml"));
}

TEST(ConfigFileTest, TheNameDecidesBetweenYamlAndJson) {
  const ScratchFolder scratch;
  for (const char* name : {"a.yaml", "a.yml", "a.YAML"}) {
    EXPECT_EQ(to_text(read_config_file(scratch.write(name, "a: b"))), R"({"a":"b"})");
  }
  EXPECT_THAT([&] { read_config_file(scratch.write("a.json", "a: b")); },
              throws<InputError>("not valid JSON"));
}

TEST(ConfigFileTest, BareScalarsHaveTypesAndQuotedOnesAreText) {
  EXPECT_EQ(yaml_as_json("a: [2e-5, .5, +3, 010, 10_000, True, off, ~, nan, 3h, 1.2.3]\nb:"),
            R"({"a":[2e-05,0.5,3,10,10000,true,false,null,"nan","3h","1.2.3"],"b":null})");
  EXPECT_EQ(yaml_as_json("a: ['2e-5', \"true\", 'null', '', !!str 1]\n1: |\n  x\n  \ty\n"),
            R"({"a":["2e-5","true","null","","1"],"1":"x\n\ty\n"})");
}

TEST(ConfigFileTest, AKeyThatTakesOnlyTextGetsItAsItWasTyped) {
  EXPECT_EQ(yaml_as_json("output: 1.10\ndata: {template_date: 2025-01-31, train: [007]}"),
            R"({"output":"1.10","data":{"template_date":"2025-01-31","train":["007"]}})");
  EXPECT_EQ(yaml_as_json("output: no\ndata.eval: 0.1\ndeepspeed: false"),
            R"({"output":"no","data.eval":0.1,"deepspeed":false})");
}

TEST(ConfigFileTest, AnEmptyLoraSectionCouldMeanEitherAndIsRefused) {
  EXPECT_THAT([] { yaml_as_json("lora:\n  # rank: 8\noutput: a"); },
              throws<InputError>("lora: {}"));
}

TEST(ConfigFileTest, AMapsOwnKeysWinOverMergedOnes) {
  EXPECT_EQ(yaml_as_json("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}"),
            R"({"a":{"x":1,"y":1},"b":{"y":2,"z":2},"c":{"x":3,"y":1,"z":2}})");
}

TEST(ConfigFileTest, ReadsWhatEditorsSaveLikeACleanFile) {
  for (const char* text : {"\xEF\xBB\xBF# c\r\na:\r\n  b: |\r\n    x\r\n", "a:\r  b: |\r    x\r",
                           "---\na:\t\n\t\n  b: |\n    x\n...\n", "a:\n  b: |\n    x\n---\n"}) {
    EXPECT_EQ(yaml_as_json(text), R"({"a":{"b":"x\n"}})") << text;
  }
}

TEST(ConfigFileTest, RefusesWithTheLineAndTheRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"a: 1\nb: 2\na: 3", "line 3 of run.yaml repeats the key \"a\""},
      {"a:\n\tb: 1", "line 2 of run.yaml is indented with a tab"},
      {"a:\n  \tb: 1", "line 2 of run.yaml"},
      {"a: 1\n---\nb: 2", "line 3 of run.yaml begins a second document"},
      {"a: \"open\nb: 2\n", "Close the quote"},
      {"a: [1, 2\nb: 2\n", "Close the bracket"},
      {"a:\u00A01\nb: 2", "no-break"},
      {"a:\n\u00A0\u00A0b: 2", "no-break"},
      {"```yaml\na: 1\n```", "backticks"},
      {"a: *visual*", "in quotes"},
      {"a: {{ bos_token }}", "in quotes"},
      {"a: \"C:\\data\"", "single quotes"},
      {"a: !include b.yaml", "has the tag"},
      {"a: &a [*a]", "within its own anchor"},
      {"a: {<<: 1}", "merges what is not a map"},
      {"a: caf\xE9", "line 1 of run.yaml is not UTF-8"},
      {std::string("\xFF\xFEx\0:\0", 6), "UTF-16"},
      {"a: " + std::string(40, '[') + std::string(40, ']'), "deep"},
      {"output:runs", "a space after the colon"},
      {"# nothing", "holds no settings"},
      {",", "run.yaml"},
  };
  for (const auto& refusal : cases) {
    EXPECT_THAT([&] { yaml_as_json(refusal.first); }, throws<InputError>(refusal.second))
        << refusal.first;
  }
}

TEST(ConfigFileTest, BoundsWhatAliasesCopy) {
  std::string text = "a0: &a0 " + std::string(1000, 'x') + "\n";
  for (int i = 1; i < 30; ++i) text += str("a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  EXPECT_THAT([&] { yaml_as_json(text); }, throws<InputError>("aliases past 1 MiB"));
}

TEST(OtherNamesTest, NameOurKeyAndAtTheTopTheConverter) {
  EXPECT_THAT(hint_for("learning_rate"),
              Optional(AllOf(HasSubstr("optimizer.lr"), HasSubstr("sluice convert"))));
  EXPECT_THAT(hint_for("train.learning_rate"),
              Optional(AllOf(HasSubstr("optimizer.lr"), Not(HasSubstr("convert")))));
  EXPECT_THAT(hint_for("lora.r"), Optional(HasSubstr("lora.rank")));
  for (const char* key : {"r", "train.r", "learning", "", "lora.", "lora_r lora_rank"}) {
    EXPECT_EQ(hint_for(key), std::nullopt) << key;
  }
}

}  // namespace
}  // namespace sluice::config
