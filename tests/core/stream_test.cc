// The contract of Stream and Device, on every back end.

#include "sluice/core/stream.h"

#include <chrono>
#include <thread>
#include <vector>

#include <gmock/gmock.h>

#include "sluice/core/device.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"

namespace sluice {
namespace {

using testing::Each;
using testing::ElementsAre;

class StreamTest : public DeviceTest {};
SLUICE_ON_EVERY_DEVICE(StreamTest);

TEST_P(StreamTest, DeviceGivesZeroedAlignedMemory) {
  const Buffer buffer = allocate(1001, DType::kByte);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data) % 256, 0);
  EXPECT_THAT(download<uint8_t>(buffer), Each(0));
  EXPECT_EQ(device().allocate(0), nullptr);
  EXPECT_GT(device().free_bytes(), 0);
}

TEST_P(StreamTest, DeviceSaysHowMuchMemoryItCouldNotTake) {
  EXPECT_THAT([&] { device().allocate(int64_t{1} << 60U); }, throws<Error>("1024.00 PiB"));
}

TEST_P(StreamTest, CopiesAndFillsInOrder) {
  const Buffer buffer = upload<int32_t>({1, 2, 3, 4});
  stream().copy(buffer.slice(2, 2), buffer.slice(0, 2));
  stream().fill(buffer.slice(0, 1), 0xFF);
  stream().copy(buffer, buffer);
  stream().copy({}, {});
  stream().fill({}, 1);
  EXPECT_THAT(download<int32_t>(buffer), ElementsAre(-1, 2, 1, 2));
  EXPECT_THAT([&] { stream().copy(buffer, buffer.slice(0, 3)); }, throws<Error>("12 bytes to 16"));
}

TEST_P(StreamTest, PoisonIsNanInEveryFloatingPointType) {
  const Buffer buffer = allocate(8, DType::kByte);
  stream().fill(buffer, kPoisonByte);
  EXPECT_THAT(download<double>(buffer), Each(testing::IsNan()));
  std::vector<uint8_t> bytes = download<uint8_t>(buffer);
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    std::vector<float> values(8 / size_of(dtype));
    convert(buffer_of(values), buffer_of(bytes, dtype));
    EXPECT_THAT(values, Each(testing::IsNan()));
  }
}

TEST_P(StreamTest, WaitsForAHostThreadBeforeItReadsPinnedMemory) {
  const MemoryHandle memory = map_host_memory(sizeof(int32_t));
  const Buffer host{memory.get(), 1, DType::kInt32};
  const MemoryHandle pinned = device().pin(host);
  const Buffer on_device = allocate(1, DType::kInt32);
  const Promise written;
  const std::jthread producer([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    *host.as<int32_t>() = 42;
    written.finish();
  });
  stream().wait(written.event());
  stream().copy(on_device, host);
  EXPECT_THAT(download<int32_t>(on_device), ElementsAre(42));
}

// Two streams pass a value along an array, so one step that runs early leaves zeros behind it.
TEST_P(StreamTest, EventsOrderStreamsThatPauseAtRandom) {
  constexpr int kSteps = 60;
  const auto chaotic = Device::open(GetParam(), 0, /*chaos_seed=*/1);
  const std::array streams{chaotic->make_stream("even"), chaotic->make_stream("odd")};
  const Buffer relay = allocate(kSteps + 1, DType::kByte);
  streams[0]->fill(relay.slice(0, 1), 7);
  Event passed;
  for (int step = 0; step < kSteps; ++step) {
    Stream& runner = *streams.at(step % 2);
    runner.wait(passed);
    runner.copy(relay.slice(step + 1, 1), relay.slice(step, 1));
    passed = runner.record();
  }
  passed.wait();
  EXPECT_TRUE(passed.done());
  EXPECT_THAT(download<uint8_t>(relay), Each(7));
}

TEST_P(StreamTest, ServesAnAttachedThread) {
  const Buffer buffer = allocate(3, DType::kByte);
  std::jthread([&] {
    device().attach_thread();
    const auto own = device().make_caller_stream("worker");
    own->fill(buffer, 9);
    own->synchronize();
  }).join();
  EXPECT_THAT(download<uint8_t>(buffer), Each(9));
}

std::vector<int64_t> pauses(const std::optional<uint64_t>& seed, std::string_view stream) {
  Delays delays = Device::open(DeviceKind::kCpu, 0, seed)->delays_for(stream);
  std::vector<int64_t> microseconds(100);
  for (int64_t& pause : microseconds) pause = delays.next().count();
  return microseconds;
}

TEST(DelaysTest, DependOnTheSeedAndTheStreamsNameAlone) {
  EXPECT_THAT(pauses(std::nullopt, "copy"), Each(0));
  EXPECT_EQ(pauses(1, "copy"), pauses(1, "copy"));
  EXPECT_NE(pauses(1, "copy"), pauses(2, "copy"));
  EXPECT_NE(pauses(1, "copy"), pauses(1, "compute"));
}

}  // namespace
}  // namespace sluice
