#include "core/host.h"

#include <gmock/gmock.h>

#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

TEST(HostTest, RefusesCardsOlderThanAmpere) {
  EXPECT_THAT([] { require_supported_gpu("Tesla T4", 7, 5); },
              throws<InputError>("Tesla T4 has compute capability 7.5"));
  EXPECT_NO_THROW(require_supported_gpu("A100", 8, 0));
  EXPECT_NO_THROW(require_supported_gpu("RTX 5090", 12, 0));
}

}  // namespace
}  // namespace sluice
