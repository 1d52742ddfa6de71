#include "sluice/dist/world.h"

#include <array>
#include <stdexcept>

#include <gmock/gmock.h>

#include "dist/topology.h"
#include "dist/warning_relay.h"
#include "sluice/core/log.h"
#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

using testing::ElementsAre;

bool is_last_rank() { return world().rank() == world().size() - 1; }

// Whether `action` throws a `Type` that the world knows every rank to have thrown.
template <class Type>
testing::AssertionResult shares(const std::function<void()>& action, const std::string& text) {
  try {
    action();
  } catch (const Error& error) {
    const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    const bool expected = world().is_shared(error) && bad_input == std::is_same_v<Type, InputError>;
    return testing::AssertionResult(expected && str(error.what()).find(text) != std::string::npos)
           << "it threw: " << error.what();
  }
  return testing::AssertionFailure() << "it threw nothing";
}

TEST(WorldTest, HasTheLaunchersRanksOnThisNode) {
  const char* launched = std::getenv("OMPI_COMM_WORLD_SIZE");
  if (launched == nullptr) launched = std::getenv("PMI_SIZE");
  EXPECT_EQ(str(world().size()), launched == nullptr ? "1" : launched);
  EXPECT_EQ(world().local_size(), world().size());
  EXPECT_EQ(world().local_rank(), world().rank());
  EXPECT_GE(world().threads(), 1);
  EXPECT_LE(world().threads(), allowed_cores().count());
}

TEST(WorldTest, ReducesNumbers) {
  const double size = world().size();
  std::array sums{1.0, world().rank() + 1.0};
  std::array maxima{-1.0 - world().rank(), world().rank() + 1.0};
  world().all_reduce(sums, Reduction::kSum);
  world().all_reduce(maxima, Reduction::kMax);
  EXPECT_THAT(sums, ElementsAre(size, size * (size + 1) / 2));
  EXPECT_THAT(maxima, ElementsAre(-1, size));
}

TEST(WorldTest, BroadcastsTextOfAnyLength) {
  const auto text_of = [](int rank) { return std::string(rank * 3'000'000, '\0') + str(rank); };
  for (int root = 0; root < world().size(); ++root) {
    EXPECT_TRUE(world().broadcast(text_of(world().rank()), root) == text_of(root));
  }
  EXPECT_EQ(world().broadcast(world().rank() == 0 ? "" : "ignored"), "");
}

TEST(WorldTest, AgreementsDoNotQueueBehindCollectives) {
  const auto device = world().open_device(DeviceKind::kCpu);
  const auto group = world().connect(*device);
  const Promise gate;
  group->stream().wait(gate.event());
  int64_t count = 1;
  const Event counted = group->all_reduce({&count, 1, DType::kInt64}, Reduction::kSum);
  EXPECT_EQ(world().broadcast(str(world().rank())), "0");
  EXPECT_FALSE(counted.done());
  gate.finish();
  counted.wait();
  EXPECT_EQ(count, world().size());
}

TEST(WorldTest, TogetherSharesAnErrorWithItsKind) {
  const auto last_rank_throws = [](const auto& error) {
    return [error] {
      world().together([&] {
        if (is_last_rank()) throw error;
      });
    };
  };
  EXPECT_TRUE(shares<InputError>(last_rank_throws(InputError("no file")), "no file"));
  EXPECT_TRUE(shares<Error>(last_rank_throws(Error("disk full")), "disk full"));
  EXPECT_TRUE(shares<Error>(last_rank_throws(std::out_of_range("foreign")), "foreign"));
  EXPECT_FALSE(world().is_shared(Error("local")));
}

TEST(WorldTest, TogetherTakesTheLowestFailingRankAndNamesIt) {
  if (world().size() == 1) GTEST_SKIP() << "needs several ranks";
  const auto all_but_the_first_throw = [] {
    world().together([] {
      if (world().rank() == 1) throw InputError("mine");
      if (world().rank() > 1) throw Error("another");
    });
  };
  EXPECT_TRUE(shares<InputError>(all_but_the_first_throw, "on rank 1: mine"));
}

TEST(WorldTest, OnFirstRankRunsOnceAndSharesTheOutcome) {
  int runs = 0;
  EXPECT_EQ(world().on_first_rank([&] { return str("run ", ++runs); }), "run 1");
  EXPECT_EQ(runs, world().rank() == 0 ? 1 : 0);
  const auto fail = []() -> std::string { throw InputError("no data"); };
  EXPECT_TRUE(shares<InputError>([&] { world().on_first_rank(fail); }, "no data"));
}

TEST(WorldTest, NamesTheFirstRankAndLineThatDiffer) {
  EXPECT_NO_THROW(world().require_same("a\nb", "the config"));
  if (world().size() == 1) return;
  const auto others_have = [](const std::string& text) {
    return [text] { world().require_same(world().rank() == 0 ? "a\nlr 1\nz" : text, "it"); };
  };
  EXPECT_TRUE(shares<InputError>(others_have("a\nlr 2\nz"),
                                 "on rank 1: it has `lr 2` where rank 0 has `lr 1`"));
  EXPECT_TRUE(shares<InputError>(others_have(""), "it has `` where rank 0 has `a`"));
}

TEST(WarningRelayTest, PrintsOnceWhatOnlyOtherRanksHaveToSay) {
  std::vector<std::string> news(1);
  for (int rank = 1; rank <= 3; ++rank) {
    WarningRelay relay(rank);
    log::warning("the data is odd");
    if (rank > 1) log::warning("the disk is slow");
    EXPECT_TRUE(relay.has_news());
    news.push_back(relay.take_news());
    EXPECT_FALSE(relay.has_news());
  }
  testing::internal::CaptureStderr();
  {
    WarningRelay first(0);
    log::warning("the data is odd");
    first.print(news);
    first.print(news);
  }
  {
    const WarningRelay late(5);
    log::warning("the end is near");
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "warning: the data is odd\nwarning: on rank 2 and 1 more: the disk is slow\n"
            "warning: on rank 5: the end is near\n");
  log::set_level(log::Level::kInfo);
}

TEST(WorldTest, PrefersAGpu) {
  EXPECT_EQ(world().open_device(std::nullopt)->kind(),
            Device::count_gpus() > 0 ? DeviceKind::kCuda : DeviceKind::kCpu);
}

TEST(WorldTest, SharesTheLackOfAGpu) {
  if (Device::count_gpus() > 0) GTEST_SKIP() << "needs a machine with no GPU";
  EXPECT_TRUE(
      shares<InputError>([] { world().open_device(DeviceKind::kCuda); }, "train.device=cpu"));
}

TEST(WorldTest, RefusesTwoRanksOnOneGpu) {
  SLUICE_NEEDS_GPU();
  const ScopedVariable sharing("SLUICE_TEST_SHARE_GPU", std::nullopt);
  const auto open = [] { return world().open_device(DeviceKind::kCuda); };
  if (world().size() > Device::count_gpus()) {
    EXPECT_TRUE(shares<InputError>(open, "would share one GPU"));
  } else {
    EXPECT_EQ(open()->index(), world().local_rank());
  }
}

TEST(WorldTest, TakesTheTestModeFromTheEnvironment) {
  const auto chaotic_with = [](const std::optional<std::string>& seed) {
    const ScopedVariable chaos("SLUICE_TEST_CHAOS", seed);
    return world().open_device(DeviceKind::kCpu)->chaotic();
  };
  EXPECT_FALSE(chaotic_with(std::nullopt));
  EXPECT_TRUE(chaotic_with("0"));
  EXPECT_TRUE(shares<InputError>([&] { chaotic_with(is_last_rank() ? "7x" : "7"); }, "\"7x\""));
}

}  // namespace
}  // namespace sluice
