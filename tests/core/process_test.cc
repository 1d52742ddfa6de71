#include "core/process.h"

#include <csignal>

#include <gtest/gtest.h>

namespace sluice {
namespace {

TEST(ProcessTest, TellsOfAFailureThoughItsLauncherIgnoredChildren) {
  ASSERT_NE(std::signal(SIGCHLD, SIG_IGN), SIG_ERR);
  Process process({.argv = {"sh", "-c", "exit 3"}});
  EXPECT_FALSE(process.succeeded());
  EXPECT_EQ(process.ending(), "with status 3");
}

}  // namespace
}  // namespace sluice
