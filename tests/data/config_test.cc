#include "src/data/config.h"

#include "core/fields.h"
#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice::data {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

class DataConfigTest : public ::testing::Test {
 protected:
  DataConfigTest() { config.declare(fields); }
  auto setting(const std::string& assignment) {
    return [this, assignment] { fields.apply_override(assignment); };
  }

  DataConfig config;
  Fields fields;
};

TEST_F(DataConfigTest, EvalIsPathsOrAShare) {
  fields.apply_override("data.eval=0.02");
  EXPECT_EQ(config.eval.held_out, 0.02);
  EXPECT_EQ(fields.to_json()["data"]["eval"], 0.02);
  fields.apply_override("data.eval=held.txt");
  EXPECT_EQ(config.eval.sources, at_paths({"held.txt"}));
  EXPECT_EQ(config.eval.held_out, 0);
  fields.apply_override("data.eval=null");
  EXPECT_FALSE(config.eval.given());
  EXPECT_THAT([&] { fields.read({{"data", {{"eval", 1}}}}, "a test"); },
              throws<InputError>("a share below 1"));
}

TEST_F(DataConfigTest, AListWithAnObjectHasASourceForEachItem) {
  fields.apply_override(R"(data.train=["a", "b"])");
  EXPECT_EQ(config.train, at_paths({"a", "b"}));
  fields.apply_override(R"(data.train=["a", {"path": ["b", "c"], "weight": 2, "name": "n"}])");
  const DataSources expected{{{"a"}}, {{"b", "c"}, 2, "n"}};
  EXPECT_EQ(config.train, expected);
  fields.read(fields.to_json(), "a test");
  EXPECT_EQ(config.train, expected);

  EXPECT_THAT(setting(R"(data.train=[{"path": "a", "wieght": 2}])"),
              throws<InputError>("item 1 of data.train", "Did you mean weight?"));
  EXPECT_THAT(setting(R"(data.train=["a", {"weight": 2}])"),
              throws<InputError>("item 2", "no path"));
  EXPECT_THAT(setting(R"(data.train=[{"path": "a", "weight": 0}])"), throws<InputError>("above 0"));
}

TEST_F(DataConfigTest, TheDocumentedDefaultsAreAccepted) {
  const Json defaults = fields.to_json();
  fields.read(defaults, "a test");
  fields.read(parse_json(R"({"data": {"train": null, "eval": null, "format": "auto", "columns": {},
      "chat_template": "auto", "template_args": {}, "train_on": "assistant", "overlong": "auto",
      "cache": "auto", "pack": "auto", "shuffle": true}})",
                         "a test"),
              "a test");
  EXPECT_EQ(fields.to_json(), defaults);
}

TEST_F(DataConfigTest, ObjectsAreSetWholeOrByMember) {
  fields.apply_override(R"(data.columns={"prompt": "q"})");
  fields.apply_override("data.columns.completion=a");
  EXPECT_THAT(config.columns, ElementsAre(Pair("completion", "a"), Pair("prompt", "q")));
  fields.apply_override("data.template_args.enable_thinking=false");
  EXPECT_EQ(config.template_args, R"({"enable_thinking":false})");
  EXPECT_THAT(setting("data.columns.body=text"), throws<InputError>("keys among text, messages"));
  EXPECT_THAT(setting("data.template_args=1"), throws<InputError>("expected an object"));
}

TEST_F(DataConfigTest, TheTemplatesDateIsADayOfTheCalendar) {
  fields.apply_override("data.template_date=2024-02-29");
  EXPECT_EQ(config.template_date, "2024-02-29");
  for (const std::string wrong : {"2025-02-29", "1 May", "20250131"}) {
    EXPECT_THAT(setting("data.template_date=" + wrong), throws<InputError>("such as 2025-01-31"));
  }
}

TEST_F(DataConfigTest, PiecesToLeaveOutAreOneKindOrAList) {
  fields.apply_override("data.leave_out=thoughts");
  EXPECT_THAT(config.leave_out, ElementsAre("thoughts"));
  fields.apply_override(R"(data.leave_out=["tools", "system"])");
  EXPECT_THAT(config.leave_out, ElementsAre("tools", "system"));
  EXPECT_THAT(setting("data.leave_out=answers"), throws<InputError>("system, thoughts, tools"));
}

}  // namespace
}  // namespace sluice::data
