#include "src/runtime/config_changes.h"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

namespace sluice::runtime {
namespace {

// In any order of keys.
void expect_amended(const char* config, const char* asked, const char* expected) {
  EXPECT_EQ(nlohmann::json::parse(to_text(amended(Json::parse(config), Json::parse(asked)))),
            nlohmann::json::parse(expected))
      << asked;
}

TEST(ConfigChangesTest, RopeReachesEveryPlaceThatCouldHideIt) {
  const char* of_5 = R"({"rope_parameters": {"rope_type": "yarn", "rope_theta": 9}})";
  expect_amended(of_5, R"({"rope_scaling.rope_type": "linear", "rope_scaling.factor": 4})",
                 R"({"rope_parameters": {"rope_type": "linear", "rope_theta": 9, "factor": 4}})");
  expect_amended(of_5, R"({"rope_scaling": null})",
                 R"({"rope_parameters": {"rope_type": "default", "rope_theta": 9}})");
  expect_amended(R"({"rope_parameters": {"full_attention": {"rope_theta": 9}}})",
                 R"({"rope_theta": 5})",
                 R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}, "rope_theta": 5})");

  const char* of_4 = R"({"rope_theta": 9})";
  expect_amended(of_4, R"({"rope_parameters": {"rope_theta": 5}})", R"({"rope_theta": 5})");
  expect_amended(of_4, R"({"rope_parameters": {"type": "linear"}})",
                 R"({"rope_theta": 9, "rope_scaling": {"type": "linear", "rope_type": "linear"}})");
  expect_amended(R"({"rope_scaling": {"type": "linear"}})", R"({"rope_scaling": null})", "{}");
}

TEST(ConfigChangesTest, KeysOfTheTextModelGoThere) {
  expect_amended(R"({"a": 1, "text_config": {"b": 1}})", R"({"a": 2, "b": 3})",
                 R"({"a": 2, "text_config": {"b": 3}})");
}

TEST(ConfigChangesTest, AnAdaptersRecordGivesTheChangedConfigBack) {
  const Json base = Json::parse(R"({"a": 1, "text_config": {"vocab_size": 7}, "c": 2})");
  const Json changed = with_vocabulary(amended(base, {{"c", nullptr}}), 9);
  EXPECT_EQ(vocabulary_in(changed), 9);
  EXPECT_EQ(with_changes(base, changes_between(base, changed)), changed);
}

}  // namespace
}  // namespace sluice::runtime
