#include "src/data/partial_token_file.h"

#include <gmock/gmock.h>

#include "sluice/core/numeric.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

class DraftTest : public ::testing::Test {
 protected:
  // Ends within its second record, with more written than saved.
  static void begin(PartialTokenFile& draft) {
    draft.writer().append(std::array{1, 2});
    draft.writer().end_record(RecordKind::kText, {});
    draft.writer().append(std::array{3});
    draft.reach({.file = 1, .pieces = 7, .notes = "so far"});
    draft.save();
    draft.writer().append(std::vector<int32_t>(kMiB, 9));
  }
  void interrupt() const {
    PartialTokenFile draft(cache.path(), "name", 10);
    begin(draft);
  }
  std::vector<std::filesystem::path> entries() const {
    return {std::filesystem::directory_iterator(cache.path()), {}};
  }

  ScratchFolder cache;
};

TEST_F(DraftTest, TheNextJobGoesOnFromWhatWasSaved) {
  interrupt();
  {
    PartialTokenFile draft(cache.path(), "name", 10);
    EXPECT_EQ(draft.place().file, 1);
    EXPECT_EQ(draft.place().pieces, 7);
    draft.writer().append(std::array{4});
    draft.writer().end_record(RecordKind::kText, {});
    draft.publish(cache.path() / "done");
  }
  ASSERT_THAT(entries(), ::testing::ElementsAre(cache.path() / "done"));
  const TokenFile file(cache.path() / "done");
  EXPECT_EQ(file.notes(), "so far");
  ASSERT_EQ(file.records(), 2);
  std::vector<int32_t> ids(file.record(1).tokens);
  file.read_ids(1, 0, ids);
  EXPECT_THAT(ids, ::testing::ElementsAre(3, 4));
}

TEST_F(DraftTest, LeavesAloneALiveJobsDraftAndOneOfOtherData) {
  interrupt();
  EXPECT_EQ(PartialTokenFile(cache.path(), "other", 10).place().pieces, 0);
  const PartialTokenFile live(cache.path(), "name", 10);
  EXPECT_EQ(live.place().pieces, 7);
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
}

TEST_F(DraftTest, StartsAfreshIfTheSavedTokensAreDamaged) {
  interrupt();
  File(entries().at(0) / "tokens", File::Mode::kUpdate).write(64, "\5");
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
}

TEST_F(DraftTest, SweepsAwayWhatNoJobCanGoOnWith) {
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

TEST_F(DraftTest, IsPrivate) {
  interrupt();
  EXPECT_EQ(std::filesystem::status(entries().at(0)).permissions(),
            std::filesystem::perms::owner_all);
}

TEST_F(DraftTest, StartsAfreshIfTheSavedTokensAreLost) {
  interrupt();
  std::filesystem::resize_file(entries().at(0) / "tokens", 0);
  EXPECT_EQ(PartialTokenFile(cache.path(), "name", 10).place().pieces, 0);
  EXPECT_THAT(entries(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace sluice
