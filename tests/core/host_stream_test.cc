#include "core/host_stream.h"

#include <vector>

#include <gmock/gmock.h>

#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using Runs = HostStream::Runs;

TEST(HostStreamTest, AWorkerRunsBesideTheCaller) {
  HostStream stream(Runs::kOnWorker);
  const Promise gate;
  std::thread::id ran_on;
  stream.wait(gate.event());
  stream.submit([&] { ran_on = std::this_thread::get_id(); });
  const Event finished = stream.record();
  EXPECT_FALSE(finished.done());
  gate.finish();
  finished.wait();
  EXPECT_THAT(ran_on, testing::Not(testing::AnyOf(std::thread::id(), std::this_thread::get_id())));
}

TEST(HostStreamTest, FinishesItsWorkInOrderBeforeItGoes) {
  std::vector<int> ran;
  std::vector<int> submitted;
  {
    HostStream stream(Runs::kOnWorker, Delays(RandomKey(1)));
    for (int i = 0; i < 50; ++i) {
      stream.submit([&ran, i] { ran.push_back(i); });
      submitted.push_back(i);
    }
  }
  EXPECT_EQ(ran, submitted);
}

TEST(HostStreamTest, AFailureSkipsLaterWorkAndSpreadsToStreamsThatWait) {
  HostStream failing(Runs::kOnWorker);
  HostStream waiting(Runs::kOnWorker);
  bool ran = false;
  const Event before = failing.record();
  failing.submit([] { throw InputError("first"); });
  failing.submit([&] { ran = true; });
  waiting.wait(failing.record());
  waiting.submit([&] { ran = true; });
  EXPECT_THAT([&] { waiting.synchronize(); }, throws<InputError>("first"));
  EXPECT_THAT([&] { failing.synchronize(); }, throws<InputError>("first"));
  EXPECT_NO_THROW(before.wait());
  EXPECT_FALSE(ran);
}

TEST(HostStreamTest, OnTheCallerItRunsAndThrowsAtOnce) {
  HostStream stream(Runs::kOnCaller);
  std::thread::id ran_on;
  stream.submit([&] { ran_on = std::this_thread::get_id(); });
  EXPECT_EQ(ran_on, std::this_thread::get_id());
  EXPECT_TRUE(stream.record().done());
  EXPECT_THAT([&] { stream.submit([] { throw Error("now"); }); }, throws<Error>("now"));
}

}  // namespace
}  // namespace sluice
