#include "sluice/core/error.h"

#include <cstdint>

#include <gmock/gmock.h>

#include "tests/support/errors.h"

namespace sluice {
namespace {

TEST(CheckTest, BlamesSluiceAndNotTheUser) {
  EXPECT_NO_THROW(check(true, "unseen"));
  EXPECT_THAT([] { check(false, 3, " of ", 2); }, throws<Error>("internal error: 3 of 2"));
}

TEST(NarrowTest, PassesWhatFitsAndRefusesTheRest) {
  EXPECT_EQ(narrow<int32_t>(int64_t{INT32_MIN}), INT32_MIN);
  EXPECT_EQ(narrow<uint16_t>(65535), 65535);
  EXPECT_EQ(narrow<uint64_t>(0), 0);
  EXPECT_THAT([] { narrow<int32_t>(int64_t{INT32_MAX} + 1); }, throws<Error>("32 bits"));
  EXPECT_THAT([] { narrow<uint64_t>(int64_t{-1}); }, throws<Error>("-1 does not fit"));
  EXPECT_THAT([] { narrow<int64_t>(UINT64_MAX); }, throws<Error>("does not fit"));
}

}  // namespace
}  // namespace sluice
