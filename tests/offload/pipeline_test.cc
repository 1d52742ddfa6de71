#include "sluice/offload/pipeline.h"

#include <deque>

#include <gmock/gmock.h>

#include "sluice/offload/arena.h"
#include "tests/offload/swapping.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace sluice {
namespace {

using Sites = Job::Sites;
using Chunks = std::span<const Buffer>;

constexpr int64_t kTierBytes = 4 * kMiB;
constexpr int64_t kManyChunks = 100'003;  // fp32 elements

PipelineShape lanes_of(int host, int device, int64_t bytes = PipelineShape::kMinLaneBytes) {
  return {host, device, bytes, true, true, true};
}

// A device in test mode, with some room on every tier.
class PipelineTest : public DeviceTest {
 protected:
  void SetUp() override {
    if (GetParam() == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    open(Device::open(GetParam(), 0, /*chaos_seed=*/1));
    store_.emplace(std::vector<std::string>{folder("a"), folder("b")}, kTierBytes);
    swapper_.emplace(*store_);
    tiers_ = {arena(Tier::kDevice, kTierBytes), arena(Tier::kHost, kTierBytes), store_->extent()};
  }

  std::string folder(const char* name) const { return scratch_.path() / name; }

  Pipeline make_pipeline(const PipelineShape& shape = lanes_of(3, 2)) {
    return {"test",
            device(),
            shape,
            arena(Tier::kHost, shape.staging_bytes(Tier::kHost)),
            arena(Tier::kDevice, shape.staging_bytes(Tier::kDevice)),
            &*store_};
  }

  // A new array that holds random_bytes(its size, seed).
  Extent array(Tier tier, int64_t elements, uint64_t seed = 0, DType dtype = DType::kFp32) {
    const auto index = static_cast<size_t>(tier);
    const Extent extent = tiers_.at(index).view(dtype, elements, used_.at(index));
    used_.at(index) += footprint(extent.bytes());
    put(extent, random_bytes(extent.bytes(), seed));
    return extent;
  }
  void free_arrays() { used_ = {}; }

  void put(const Extent& extent, Bytes bytes) {
    if (extent.tier() == Tier::kNvme) return swapper_->write(extent, bytes);
    stream().copy(extent.memory(), {bytes.data(), extent.bytes()});
    stream().synchronize();
  }

  bool holds(const Extent& extent, uint64_t seed) {
    const Bytes expected = random_bytes(extent.bytes(), seed);
    if (extent.tier() == Tier::kNvme) return swapper_->read(extent) == expected;
    const std::vector<char> found = download<char>(extent.memory());
    return std::string_view(found.data(), found.size()) == expected;
  }

  // With one job: out = state, state = in. A narrower operand goes along unchanged.
  void expect_shift(Pipeline& pipeline, Sites sites, std::array<Tier, 3> tiers, int64_t elements) {
    SCOPED_TRACE(str(name_of(tiers[0]), " to ", name_of(tiers[1]), " to ", name_of(tiers[2]), ", ",
                     elements, " elements"));
    free_arrays();
    const Extent in = array(tiers[0], elements, 1);
    const Extent state = array(tiers[1], elements, 2);
    const Extent narrow = array(tiers[1], elements, 3, DType::kBf16);
    const Extent out = array(tiers[2], elements, 4);
    const Extent neighbor = array(tiers[2], 100, 5);
    const auto shift = [](Chunks chunks, int64_t /*first*/, Stream& stream) {
      EXPECT_TRUE(chunks[3].empty());
      stream.copy(chunks[4], chunks[2]);
      stream.copy(chunks[2], chunks[0]);
    };
    pipeline
        .submit(
            {{{.from = in}, {narrow, narrow}, {state, state, true}, {}, {.to = out}}, sites, shift})
        .wait();
    EXPECT_TRUE(holds(in, 1));
    EXPECT_TRUE(holds(state, 1));
    EXPECT_TRUE(holds(narrow, 3));
    EXPECT_TRUE(holds(out, 2));
    EXPECT_TRUE(holds(neighbor, 5));
  }

 private:
  Extent arena(Tier tier, int64_t bytes) {
    return arenas_.emplace_back(device(), tier, bytes).extent();
  }

  ScratchFolder scratch_;
  std::optional<SwapStore> store_;
  std::optional<Swapper> swapper_;
  std::deque<Arena> arenas_;
  std::array<Extent, 3> tiers_;
  std::array<int64_t, 3> used_{};
};
SLUICE_ON_EVERY_DEVICE(PipelineTest);

TEST_P(PipelineTest, RunsAKernelOverEveryMixOfTiersSitesAndLanes) {
  // A chunk of the smallest lane has 8,192 of these elements.
  constexpr std::array<int64_t, 5> kLengths{1, 4095, 8192, 8193, 41'001};
  size_t turn = 0;
  for (const auto& [shape, sites] :
       {std::pair{lanes_of(1, 0), Sites::kHost}, std::pair{lanes_of(0, 1), Sites::kEither},
        std::pair{lanes_of(3, 2), Sites::kHost},
        std::pair{lanes_of(1, 3, 132 * kKiB), Sites::kDevice},
        std::pair{lanes_of(2, 2, 256 * kKiB), Sites::kEither}}) {
    SCOPED_TRACE(str(shape.host_lanes, " host and ", shape.device_lanes, " device lanes"));
    Pipeline pipeline = make_pipeline(shape);
    for (int mix = 0; mix < 27; ++mix) {
      expect_shift(pipeline, sites,
                   {kTiers.at(mix % 3), kTiers.at(mix / 3 % 3), kTiers.at(mix / 9)},
                   kLengths.at(turn++ % kLengths.size()));
    }
  }
}

TEST_P(PipelineTest, NeedsNoStagingForOperandsAtItsSite) {
  Pipeline pipeline = make_pipeline({.host_lanes = 2, .device_lanes = 2});
  expect_shift(pipeline, Sites::kHost, {Tier::kHost, Tier::kHost, Tier::kHost}, kManyChunks);
  expect_shift(pipeline, Sites::kDevice, {Tier::kDevice, Tier::kDevice, Tier::kDevice},
               kManyChunks);
}

TEST_P(PipelineTest, TellsTheKernelWhereEachChunkStarts) {
  const Extent from = array(Tier::kDevice, kManyChunks, 1);
  const Extent to = array(Tier::kNvme, kManyChunks);
  const auto fetch = [&](Chunks chunks, int64_t first, Stream& stream) {
    stream.copy(chunks[0], from.memory().slice(first, chunks[0].elements));
  };
  make_pipeline().submit({{{.to = to}}, Sites::kDevice, fetch}).wait();
  EXPECT_TRUE(holds(to, 1));
}

TEST_P(PipelineTest, CopiesInAChainThroughEveryPairOfTiersAndTwoPipelines) {
  std::array pipelines{make_pipeline(), make_pipeline(lanes_of(1, 0))};
  std::vector<Extent> chain;
  for (const int tier : {0, 0, 1, 1, 2, 2, 0, 2, 1, 0}) {
    chain.push_back(array(kTiers.at(tier), kManyChunks, chain.size()));
  }
  Event done;
  for (size_t i = 1; i < chain.size(); ++i) {
    done = pipelines.at(i % 2).copy(chain[i], chain[i - 1], {done});
  }
  done.wait();
  for (const Extent& extent : chain) EXPECT_TRUE(holds(extent, 0));
}

TEST_P(PipelineTest, WaitsForAStream) {
  const Extent source = array(Tier::kDevice, kManyChunks, 1);
  const Extent middle = array(Tier::kDevice, kManyChunks);
  const Extent to = array(Tier::kNvme, kManyChunks);
  Pipeline pipeline = make_pipeline();
  for (int i = 0; i < 20; ++i) stream().fill(middle.memory(), kPoisonByte);  // with pauses
  stream().copy(middle.memory(), source.memory());
  pipeline.copy(to, middle, {stream().record()}).wait();
  EXPECT_TRUE(holds(to, 1));
}

// Does its work when it is waited for, which shows where a lane waits.
class Tripwire final : public Event::State {
 public:
  explicit Tripwire(std::function<void()> work) : work_(std::move(work)) {}
  void wait() override { work_(); }
  bool done() override { return false; }
  double time() override { return 0; }

 private:
  std::function<void()> work_;
};

TEST_P(PipelineTest, ReadsAheadOnlyWhatIsMarkedAndOnlyOnceThatIsSafe) {
  const Extent early = array(Tier::kNvme, 1000);
  const Extent late = array(Tier::kNvme, 1000);
  const Extent early_copy = array(Tier::kHost, 1000);
  const Extent late_copy = array(Tier::kHost, 1000);
  const auto writes = [&](const Extent& extent, uint64_t seed) {
    return Event(
        std::make_shared<Tripwire>([=, this] { put(extent, random_bytes(extent.bytes(), seed)); }));
  };
  make_pipeline()
      .submit({.operands = {{early, early_copy, true}, {late, late_copy}},
               .after = {writes(late, 2)},
               .before_read_ahead = {writes(early, 1)}})
      .wait();
  EXPECT_TRUE(holds(early_copy, 1));
  EXPECT_TRUE(holds(late_copy, 2));
}

// Threads read at once, so what is written during the wait comes too late to be seen.
TEST_P(PipelineTest, ReadsAheadBeforeItWaits) {
  SwapStore store({folder("c")}, kPageBytes, {.io_uring = false});
  const Extent copy = array(Tier::kHost, kPageBytes, 0, DType::kByte);
  const auto overwrite = [&](uint64_t seed) {
    Swapper(store).write(store.extent(), random_bytes(kPageBytes, seed));
  };
  overwrite(1);
  const Arena staging(device(), Tier::kHost, PipelineShape::kMinLaneBytes);
  Pipeline("threads", device(), lanes_of(1, 0), staging.extent(), {}, &store)
      .submit({.operands = {{store.extent(), copy, true}},
               .after = {Event(std::make_shared<Tripwire>([&] { overwrite(2); }))}})
      .wait();
  EXPECT_TRUE(holds(copy, 1));
}

TEST_P(PipelineTest, ReportsAKernelsFailureAndGoesOn) {
  Pipeline pipeline = make_pipeline();
  for (const Sites sites : {Sites::kHost, Sites::kDevice}) {
    const Extent state = array(Tier::kNvme, kManyChunks);
    const auto fail = [](Chunks /*chunks*/, int64_t first, Stream& /*stream*/) {
      if (first > 0) throw Error("a broken kernel");
    };
    const Event done = pipeline.submit({{{state, state}}, sites, fail});
    EXPECT_THAT([&] { done.wait(); }, throws<Error>("a broken kernel"));
    expect_shift(pipeline, sites, {Tier::kNvme, Tier::kDevice, Tier::kNvme}, kManyChunks);
  }
}

TEST_P(PipelineTest, PassesOnAnAwaitedFailureAndWritesNothing) {
  const Extent from = array(Tier::kNvme, kManyChunks, 1);
  const Extent to = array(Tier::kHost, kManyChunks, 2);
  Pipeline pipeline = make_pipeline();
  const Promise earlier;
  const Event first = pipeline.submit({.operands = {{from, to, true}}, .after = {earlier.event()}});
  const Event second = pipeline.copy(to, from, {first});
  earlier.finish(std::make_exception_ptr(Error("an earlier failure")));
  EXPECT_THAT([&] { second.wait(); }, throws<Error>("an earlier failure"));
  EXPECT_TRUE(holds(to, 2));
  expect_shift(pipeline, Sites::kHost, {Tier::kHost, Tier::kNvme, Tier::kNvme}, kManyChunks);
}

TEST_P(PipelineTest, ReportsAFullDisk) {
  const Extent from = array(Tier::kDevice, kMiB / 2);
  const Extent to = array(Tier::kNvme, kMiB / 2);
  fill_disk_under(folder("b"));
  EXPECT_THAT([&] { make_pipeline().copy(to, from).wait(); },
              throws<Error>(folder("b"), "No space left on device"));
}

TEST_P(PipelineTest, FinishesItsJobsBeforeItGoes) {
  const Extent from = array(Tier::kNvme, kManyChunks, 1);
  const Extent middle = array(Tier::kHost, kManyChunks);
  const Extent to = array(Tier::kNvme, kManyChunks);
  Event done;
  {
    Pipeline pipeline = make_pipeline();
    done = pipeline.submit({.operands = {{middle, to}},
                            .sites = Sites::kDevice,
                            .after = {pipeline.copy(middle, from)}});
  }
  EXPECT_TRUE(done.done());
  EXPECT_TRUE(holds(to, 1));
}

TEST_P(PipelineTest, RefusesJobsThatItCannotRun) {
  Pipeline pipeline = make_pipeline(lanes_of(1, 0));
  const Extent ten = array(Tier::kHost, 10);
  EXPECT_THAT([&] { pipeline.submit({{{ten, ten}}, Sites::kDevice}); }, throws<Error>("no lane"));
  EXPECT_THAT([&] { pipeline.submit({{{ten}, {ten.slice(0, 9)}}}); }, throws<Error>("unequal"));
  EXPECT_THAT([&] { pipeline.submit({}); }, throws<Error>("no operands"));
}

}  // namespace
}  // namespace sluice
