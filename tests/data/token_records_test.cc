#include "src/data/sources/token_records.h"

#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice::data {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TokenRecord parse(const std::string& line) { return parse_token_record(line, 10).at(0); }

TEST(TokenRecordsTest, LabelsAreOptionalAndOtherKeysIgnored) {
  EXPECT_THAT(parse(R"({"id": "a", "input_ids": [0, 9.0]})").ids, ElementsAre(0, 9));
  EXPECT_THAT(parse(R"({"input_ids": [1], "labels": null})").labels, IsEmpty());
  EXPECT_THAT(parse(R"({"labels": [-100, 2], "input_ids": [1, 2]})").labels, ElementsAre(-100, 2));
}

TEST(TokenRecordsTest, RemovesMaskedPadding) {
  const TokenRecord record = parse(
      R"({"input_ids": [0, 1, 2, 0], "labels": [0, 3, 4, 0], "attention_mask": [0, 1, 1, 0]})");
  EXPECT_THAT(record.ids, ElementsAre(1, 2));
  EXPECT_THAT(record.labels, ElementsAre(3, 4));
}

TEST(TokenRecordsTest, TrainsOnlyWhereEveryMaskAgrees) {
  for (const char* key : {"assistant_masks", "completion_mask", "Loss_Mask"}) {
    EXPECT_THAT(parse(str(R"({"input_ids": [1, 2, 3], ")", key, R"(": [0, true, 1.0]})")).labels,
                ElementsAre(-100, 2, 3));
  }
  EXPECT_THAT(parse(R"({"input_ids": [1, 2, 3, 4], "labels": [5, 6, -100, 8],
                        "assistant_masks": [0, 1, 1, 1], "completion_mask": [1, 1, 1, 0]})")
                  .labels,
              ElementsAre(-100, 6, -100, -100));
}

TEST(TokenRecordsTest, TakesPackedSamplesApart) {
  const std::string padding = R"("attention_mask": [0, 1, 1, 1, 1, 1], )";
  for (const std::string& boundaries :
       {padding + R"("seq_lengths": [2, 3])", padding + R"("seq_lengths": [3, 0, 3])",
        padding + R"("position_ids": [1, 0, 1, 0, 1, 2])",
        std::string(R"("attention_mask": [0, 1, 1, 2, 2, 2])")}) {
    const auto samples =
        parse_token_record(R"({"input_ids": [0, 1, 2, 3, 4, 5], )" + boundaries + "}", 10);
    ASSERT_EQ(samples.size(), 2) << boundaries;
    EXPECT_THAT(samples[0].ids, ElementsAre(1, 2));
    EXPECT_THAT(samples[1].ids, ElementsAre(3, 4, 5));
  }
}

TEST(TokenRecordsTest, NamesTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"input_ids": [1, 2)", "parse error at column"},
      {R"({"input_ids": [1, 10]})", "input_ids[1] is 10"},
      {R"({"input_ids": [-100]})", "from 0 to 9"},
      {R"({"input_ids": [1.5]})", "is 1.5"},
      {R"({"input_ids": [4294967297]})", "is 4294967297"},
      {R"({"input_ids": [[1, 2]]})", "is [1,2]"},
      {R"({"input_ids": "1 2"})", "expected a list"},
      {R"({"input_ids": [1, 2], "loss_mask": [1, 2]})", "loss_mask[1] is 2"},
      {R"({"input_ids": [1, 2], "completion_mask": [1]})", "one for each id"},
      {R"({"input_ids": [1, 2], "seq_lengths": [1, 2]})", "add up to 3"},
      {R"({"input_ids": [1], "labels": [-1]})", "or -100"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "one for each id"},
      {R"({"ids": [1]})", "no input_ids among its keys (ids)"},
      {"[1, 2]", "a JSON array"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { parse(each.first); }, throws<RecordError>(each.second));
  }
}

}  // namespace
}  // namespace sluice::data
