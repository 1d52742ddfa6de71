#include "dist/stop_signals.h"

#include <gtest/gtest.h>

namespace sluice {
namespace {

auto handler_of(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler;
}

TEST(StopSignalsTest, TellsWhichCameFirstAndRestoresTheHandlers) {
  for (const auto& [number, name] : {std::pair{SIGUSR1, "SIGUSR1"}, std::pair{SIGTERM, "SIGTERM"},
                                     std::pair{SIGINT, "SIGINT"}, std::pair{SIGPIPE, "SIGPIPE"}}) {
    const auto before = handler_of(number);
    {
      const StopSignals signals;
      EXPECT_EQ(signals.caught(), std::nullopt);
      std::raise(number);
      std::raise(SIGTERM);
      EXPECT_EQ(signals.caught(), name);
    }
    EXPECT_EQ(handler_of(number), before);
  }
}

TEST(StopSignalsTest, CanLeaveAllButTheUsersSignalForLater) {
  const auto before = handler_of(SIGTERM);
  StopSignals signals(StopSignals::Catches::kUserSignal);
  EXPECT_EQ(handler_of(SIGTERM), before);
  std::raise(SIGUSR1);
  signals.catch_all();
  std::raise(SIGTERM);
  EXPECT_EQ(signals.caught(), "SIGUSR1");
}

TEST(StopSignalsTest, LeavesASecondInterruptToKill) {
  const StopSignals signals;
  EXPECT_NE(handler_of(SIGINT), SIG_DFL);
  std::raise(SIGINT);
  EXPECT_EQ(handler_of(SIGINT), SIG_DFL);
}

}  // namespace
}  // namespace sluice
