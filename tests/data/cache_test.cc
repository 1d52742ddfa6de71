#include "src/data/encode/cache.h"

#include <gmock/gmock.h>

#include "sluice/core/numeric.h"
#include "tests/support/scratch.h"

namespace sluice::data {
namespace {

class PartialTokenFileTest : public ::testing::Test {
 protected:
  // Ends within its second record, with more written than saved.
  static void begin(PartialTokenFile& partial) {
    partial.writer().append(std::array{1, 2});
    partial.writer().end_record(formats::RecordKind::kText, {});
    partial.writer().append(std::array{3});
    partial.reach({.file = 1, .pieces = 7, .stats = "so far"});
    partial.save();
    partial.writer().append(std::vector<int32_t>(kMiB, 9));
  }
  void interrupt() const {
    PartialTokenFile partial(cache.path(), "name", 10);
    begin(partial);
  }
  std::vector<std::filesystem::path> entries() const {
    return {std::filesystem::directory_iterator(cache.path()), {}};
  }

  ScratchFolder cache;
};

TEST_F(PartialTokenFileTest, TheNextJobGoesOnFromWhatWasSaved) {
  interrupt();
  {
    PartialTokenFile partial(cache.path(), "name", 10);
    EXPECT_EQ(partial.place().file, 1);
    EXPECT_EQ(partial.place().pieces, 7);
    partial.writer().append(std::array{4});
    partial.writer().end_record(formats::RecordKind::kText, {});
    partial.publish(cache.path() / "done");
  }
  ASSERT_THAT(entries(), ::testing::ElementsAre(cache.path() / "done"));
  const formats::TokenFile file(cache.path() / "done");
  EXPECT_EQ(file.encode_stats(), "so far");
  ASSERT_EQ(file.records(), 2);
  std::vector<int32_t> ids(file.record(1).tokens);
  file.read_ids(1, 0, ids);
  EXPECT_THAT(ids, ::testing::ElementsAre(3, 4));
}

TEST_F(PartialTokenFileTest, LeavesAloneALiveJobsFileAndOneOfOtherData) {
  interrupt();
  EXPECT_EQ(PartialTokenFile(cache.path(), "other", 10).place().pieces, 0);
  const PartialTokenFile live(cache.path(), "name", 10);
  EXPECT_EQ(live.place().pieces, 7);
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
}

TEST_F(PartialTokenFileTest, StartsAfreshIfTheSavedTokensAreDamaged) {
  interrupt();
  File(entries().at(0) / "tokens", File::Mode::kUpdate).write(64, "\5");
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
}

TEST_F(PartialTokenFileTest, SweepsAwayWhatNoJobCanGoOnWith) {
  interrupt();
  const PartialTokenFile unsaved(cache.path(), "live", 10);
  cache.write("killed-1.sluice-partial/lock", "");
  PartialTokenFile::sweep(cache.path());
  EXPECT_THAT(entries(), ::testing::SizeIs(2));
  cache.write("name.tokens", "");
  PartialTokenFile::sweep(cache.path());
  EXPECT_THAT(entries(), ::testing::UnorderedElementsAre(
                             cache.path() / "name.tokens",
                             ::testing::ResultOf([](const auto& it) { return it.string(); },
                                                 ::testing::HasSubstr("live-"))));
}

TEST_F(PartialTokenFileTest, IsPrivate) {
  interrupt();
  EXPECT_EQ(std::filesystem::status(entries().at(0)).permissions(),
            std::filesystem::perms::owner_all);
}

TEST_F(PartialTokenFileTest, StartsAfreshIfTheSavedTokensAreLost) {
  interrupt();
  std::filesystem::resize_file(entries().at(0) / "tokens", 0);
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
  EXPECT_THAT(entries(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace sluice::data
