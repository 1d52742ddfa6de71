#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include <gmock/gmock.h>

#include "sluice/core/numeric.h"
#include "src/data/rows/datasets.h"
#include "tests/support/scratch.h"

namespace sluice::data {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;
using Layout = std::vector<Ids>;  // the segment lengths of each row
using enum formats::RecordKind;

struct Given {
  formats::RecordKind kind;
  int32_t tokens;
  formats::Link link = formats::Link::kNone;
};

// Ids count up through the file, so each names its own place.
int32_t label_of(formats::RecordKind kind, int32_t id) {
  if (kind != kLabelled) return id;
  return id % 3 == 0 ? kUntrained : id + 1000;
}

Rows rows_of(const std::vector<Given>& records, const Packing& packing) {
  const ScratchFolder scratch;
  formats::TokenFileWriter writer(scratch.path() / "tokens", 10'000);
  int32_t next = 0;
  for (const auto& [kind, tokens, link] : records) {
    Ids labels;
    for (const int32_t end = next + tokens; next < end; ++next) {
      writer.append(Ids{next});
      if (kind == kLabelled) labels.push_back(label_of(kind, next));
    }
    writer.end_record(kind, {}, labels, link);
  }
  writer.finish();
  return Rows(std::make_shared<const Selection>(
      std::make_shared<const formats::TokenFile>(scratch.path() / "tokens"), packing,
      RecordUse::kSequences));
}

Layout layout_of(const Dataset& rows) {
  Layout layout;
  for (int64_t i = 0; i < rows.counts().rows; ++i) layout.push_back(rows.row(i).segment_lengths);
  return layout;
}

TEST(RowsTest, TargetsAreTheNextLabels) {
  const Row row = rows_of({{kLabelled, 5}}, {8}).row(0);
  EXPECT_THAT(row.tokens, ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(row.targets, ElementsAre(1001, 1002, kUntrained, 1004, kUntrained));
}

TEST(RowsTest, SplitsAtTheStrideAndLeavesOutALastSingleToken) {
  const Rows rows = rows_of({{kTokens, 9}, {kTokens, 1}, {kTokens, 6}}, {4});
  EXPECT_EQ(layout_of(rows), (Layout{{4}, {4}, {1}, {4}, {2}}));
  EXPECT_THAT(rows.row(1).targets, ElementsAre(5, 6, 7, 8));
}

TEST(RowsTest, DropsOrTruncatesLongLabelledRecords) {
  const std::vector<Given> records{{kLabelled, 5}, {kLabelled, 4}};
  const Rows dropped = rows_of(records, {4});
  EXPECT_EQ(layout_of(dropped), (Layout{{4}}));
  EXPECT_EQ(dropped.counts().dropped_records, 1);
  EXPECT_THAT(rows_of(records, {4, Overlong::kTruncate}).row(0).targets,
              ElementsAre(1001, 1002, kUntrained, kUntrained));
}

TEST(RowsTest, PacksAsAsked) {
  const std::vector<Given> records{{kText, 3}, {kText, 11}, {kTokens, 2}, {kTokens, 5}, {kText, 4}};
  const auto packed = [&](std::optional<bool> pack) {
    return layout_of(rows_of(records, {.sequence_length = 8, .pack = pack}));
  };
  EXPECT_EQ(packed(false), (Layout{{3}, {8}, {3}, {2}, {5}, {4}}));
  EXPECT_EQ(packed(std::nullopt), (Layout{{3, 5}, {6}, {2}, {5}, {4}}));
  EXPECT_EQ(packed(true), (Layout{{3, 5}, {6, 2}, {5}, {4}}));
}

TEST(RowsTest, SamplesThatTheUserPackedShareARowWhileTheyFit) {
  const Given sample{kLabelled, 3, formats::Link::kSameRow};
  const Rows rows = rows_of({{kLabelled, 3}, sample, sample, {kLabelled, 2}}, {8});
  EXPECT_EQ(layout_of(rows), (Layout{{3, 3}, {3}, {2}}));
  EXPECT_EQ(rows.counts().records, 2);
}

TEST(RowsTest, TheRecordsOfAChatAreDroppedTogether) {
  const Rows rows =
      rows_of({{kLabelled, 3}, {kLabelled, 5, formats::Link::kSameRecord}, {kLabelled, 4}}, {4});
  EXPECT_EQ(layout_of(rows), (Layout{{4}}));
  EXPECT_EQ(rows.counts().dropped_records, 1);
}

TEST(RowsTest, TheRecordsOfAChatAreHeldOutTogether) {
  std::vector<Given> records(150, {kTokens, 2, formats::Link::kSameRecord});
  for (size_t i = 0; i < records.size(); i += 3) records[i] = {kTokens, 2, formats::Link::kNone};
  const auto chats_in = [](const Rows& rows) {
    std::multiset<int32_t> chats;
    for (int64_t i = 0; i < rows.counts().rows; ++i) {
      for (const int32_t id : rows.row(i).tokens) chats.insert(id / 6);
    }
    return chats;
  };
  for (const bool pack : {false, true}) {
    Rows train = rows_of(records, {.sequence_length = 4, .pack = pack});
    const Rows eval = train.hold_out(0.2).data;
    EXPECT_EQ(eval.counts().records + train.counts().records, 50);
    EXPECT_TRUE(pack || eval.counts().records == 10);
    for (const auto& chats : {chats_in(train), chats_in(eval)}) {
      for (const int32_t chat : chats) EXPECT_EQ(chats.count(chat), 6);
    }
  }
}

TEST(RowsTest, ATextCountsAsARecordThoughItsStartIsHeldOut) {
  Rows train = rows_of({{kText, 100}}, {4});
  const Rows eval = train.hold_out(0.95).data;
  ASSERT_GT(train.row(0).tokens.at(0), 0);
  EXPECT_EQ(train.counts().records, 1);
  EXPECT_EQ(eval.counts().records, 1);
}

TEST(RowsTest, FindsEachOfManyRowsOnEitherSideOfASplit) {
  constexpr int32_t kRows = 1000;
  Rows train = rows_of(std::vector<Given>(kRows, {kTokens, 1}), {1});
  const Rows eval = train.hold_out(0.1).data;
  const auto ids_of = [](const Rows& rows) {
    Ids ids(rows.counts().rows);
    for (int32_t i = 0; i < std::ssize(ids); ++i) ids[i] = rows.row(i).tokens.at(0);
    return ids;
  };
  Ids merged;
  std::ranges::merge(ids_of(train), ids_of(eval), std::back_inserter(merged));
  Ids all(kRows);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_EQ(merged, all);
}

// Random records and settings, with the test's parameter as the seed.
class RowsProperty : public ::testing::TestWithParam<int> {
 protected:
  using Pairs = std::vector<std::pair<int32_t, int32_t>>;  // of a token and its target

  RowsProperty() {
    std::mt19937 random(GetParam());
    const auto below = [&](int64_t limit) { return static_cast<int32_t>(random() % limit); };
    packing = {1 + below(12), below(4) == 0 ? Overlong::kTruncate : Overlong::kAuto,
               std::array<std::optional<bool>, 3>{std::nullopt, false, true}.at(below(3))};
    records.resize(30);
    for (Given& record : records) {
      record = {static_cast<formats::RecordKind>(below(3)), 1 + below(3 * packing.sequence_length)};
    }
  }

  // What training should see, worked out with no thought of rows.
  Pairs expected_pairs() const {
    Pairs pairs;
    int32_t first = 0;
    for (const auto& [kind, tokens, link] : records) {
      int32_t kept = tokens;
      if (tokens > packing.sequence_length && kind == kLabelled) kept = 0;
      if (packing.overlong == Overlong::kTruncate) {
        kept = std::min(tokens, narrow<int32_t>(packing.sequence_length));
      }
      for (int32_t id = first; id + 1 < first + kept; ++id) {
        if (label_of(kind, id + 1) != kUntrained) pairs.emplace_back(id, label_of(kind, id + 1));
      }
      first += tokens;
    }
    return pairs;
  }

  static Pairs pairs_of(const Dataset& rows) {
    Pairs pairs;
    for (int64_t i = 0; i < rows.counts().rows; ++i) {
      const Row row = rows.row(i);
      for (size_t at = 0; at < row.tokens.size(); ++at) {
        if (row.targets.at(at) != kUntrained) pairs.emplace_back(row.tokens[at], row.targets[at]);
      }
    }
    return pairs;
  }

  // Checks that the ids from `first` to `last` are of one record, and all of it if it fits a row.
  void expect_one_record(int32_t first, int32_t last) const {
    int32_t start = 0;
    auto record = records.begin();
    for (; start + record->tokens <= first; ++record) start += record->tokens;
    EXPECT_LT(last, start + record->tokens);
    if (record->tokens <= packing.sequence_length) {
      EXPECT_EQ(last - first + 1, record->tokens);
    }
  }

  Packing packing;
  std::vector<Given> records;
};
INSTANTIATE_TEST_SUITE_P(, RowsProperty, ::testing::Range(0, 60));

TEST_P(RowsProperty, EveryTargetIsTrainedOnceAndInOrder) {
  EXPECT_EQ(pairs_of(rows_of(records, packing)), expected_pairs());
}

TEST_P(RowsProperty, SegmentsAndCountsDescribeTheRows) {
  const Rows rows = rows_of(records, packing);
  int64_t tokens = 0;
  int64_t longest = 0;
  for (int64_t i = 0; i < rows.counts().rows; ++i) {
    const Row row = rows.row(i);
    EXPECT_TRUE(packing.pack != false || row.segment_lengths.size() == 1);
    int64_t at = 0;
    for (const int32_t length : row.segment_lengths) {
      ASSERT_GE(length, 1);
      expect_one_record(row.tokens.at(at), row.tokens.at(at + length - 1));
      at += length;
    }
    EXPECT_EQ(at, std::ssize(row.tokens));
    tokens += at;
    longest = std::max(longest, at);
  }
  EXPECT_LE(longest, packing.sequence_length);
  EXPECT_EQ(rows.counts().longest_row, longest);
  EXPECT_EQ(rows.counts().tokens, tokens);
}

TEST_P(RowsProperty, HoldingOutDividesTheRowsAndKeepsTheirOrder) {
  Rows train = rows_of(records, packing);
  const DatasetCounts before = train.counts();
  const Rows eval = train.hold_out(3 / static_cast<double>(before.rows)).data;
  EXPECT_EQ(eval.counts().rows, 3);
  EXPECT_EQ(train.counts().tokens + eval.counts().tokens, before.tokens);
  Pairs merged;
  std::ranges::merge(pairs_of(train), pairs_of(eval), std::back_inserter(merged));
  EXPECT_EQ(merged, expected_pairs());
}

}  // namespace
}  // namespace sluice::data
