#include "sluice/core/event.h"

#include <chrono>
#include <memory>
#include <thread>

#include <gmock/gmock.h>

#include "sluice/core/error.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

TEST(EventTest, IsDoneByDefault) {
  EXPECT_TRUE(Event().done());
  EXPECT_NO_THROW(Event().wait());
}

TEST(EventTest, WaitsForItsPromiseAndSeesItsWork) {
  const Promise promise;
  const Event event = promise.event();
  EXPECT_FALSE(event.done());
  int result = 0;
  const std::jthread producer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    result = 42;
    promise.finish();
  });
  event.wait();
  EXPECT_EQ(result, 42);
  EXPECT_TRUE(event.done());
}

TEST(EventTest, OutlivesItsPromiseAndThrowsItsFailureEveryTime) {
  const Event event = [] {
    const Promise promise;
    promise.finish(std::make_exception_ptr(InputError("broken")));
    return promise.event();
  }();
  EXPECT_TRUE(event.done());
  EXPECT_THAT([&] { event.wait(); }, throws<InputError>("broken"));
  EXPECT_THAT([&] { event.wait(); }, throws<InputError>("broken"));
}

TEST(EventTest, AllOfHappensWithTheLastOfItsEvents) {
  const Promise early;
  const Promise late;
  const Event both = Event::all_of({late.event(), Event(), early.event()});
  early.finish();
  EXPECT_FALSE(both.done());
  const double before = seconds_now();
  late.finish();
  EXPECT_TRUE(both.done());
  EXPECT_EQ(both.time(), late.event().time());
  EXPECT_GE(both.time(), before);
  EXPECT_LE(both.time(), seconds_now());
}

TEST(EventTest, AllOfKeepsTheTimeAndTheFailureOfEventsThatAreAlreadyOver) {
  const Promise good;
  const Promise bad;
  bad.finish(std::make_exception_ptr(InputError("broken")));
  good.finish();
  const Event outer = Event::all_of({Event::all_of({good.event(), bad.event()})});
  EXPECT_EQ(outer.time(), good.event().time());
  EXPECT_THAT([&] { outer.wait(); }, throws<InputError>("broken"));
}

struct Counted final : Event::State {
  void wait() override { ++waits; }
  bool done() override { return over; }
  double time() override { return 1; }

  int waits = 0;
  bool over = false;
};

TEST(EventTest, AChainOfAllOfsWaitsForAnEventOnceAndLetsGoOfItWhenItIsOver) {
  const auto first = std::make_shared<Counted>();
  Event chain(first);
  for (int link = 0; link < 10; ++link) chain = Event::all_of({chain, chain});
  chain.wait();
  EXPECT_EQ(first->waits, 1);

  first->over = true;
  chain = Event::all_of({chain});
  EXPECT_EQ(first.use_count(), 1);
}

}  // namespace
}  // namespace sluice
