#include "src/plan/probe/memory.h"

#include "sluice/offload/arena.h"
#include "sluice/offload/pipeline.h"
#include "src/plan/probe/timing.h"

namespace sluice {
namespace {

// Both far beyond the caches. A GPU's copy must also be long beside the wait for its end.
constexpr int64_t kCpuBytes = 128 * kMiB;
constexpr int64_t kGpuBytes = kGiB;

}  // namespace

double measure_device_memory(Device& device, int threads, double seconds) {
  const bool gpu = device.kind() == DeviceKind::kCuda;
  const int64_t bytes = gpu ? kGpuBytes : kCpuBytes;
  const Arena from(device, Tier::kDevice, bytes, threads);
  const Arena to(device, Tier::kDevice, bytes, threads);
  Pipeline lanes("copy", device, {.device_lanes = gpu ? 1 : threads, .lane_bytes = 2 * kMiB}, {},
                 {}, nullptr);
  const Job copy{.operands = {{.from = from.extent()}, {.to = to.extent()}},
                 .sites = Job::Sites::kDevice,
                 .kernel = [](std::span<const Buffer> chunks, int64_t /*first*/, Stream& stream) {
                   stream.copy(chunks[1], chunks[0]);
                 }};
  return static_cast<double>(2 * bytes) *
         runs_per_second(seconds, [&] { lanes.submit(copy).wait(); });
}

double measure_link(Device& device, double seconds) {
  const Arena host(device, Tier::kHost, 2 * kCpuBytes);
  const Arena remote(device, Tier::kDevice, 2 * kCpuBytes);
  const auto half = [](const Arena& arena, int which) {
    return arena.extent().memory().slice(which * kCpuBytes, kCpuBytes);
  };
  const auto to_device = device.make_stream("to device");
  const auto to_host = device.make_stream("to host");
  return kCpuBytes * runs_per_second(seconds, [&] {
           to_device->copy(half(remote, 0), half(host, 0));
           to_host->copy(half(host, 1), half(remote, 1));
           to_device->synchronize();
           to_host->synchronize();
         });
}

}  // namespace sluice
