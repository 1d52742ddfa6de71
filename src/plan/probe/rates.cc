#include "src/plan/probe/rates.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/core/random.h"
#include "sluice/offload/arena.h"
#include "sluice/offload/pipeline.h"
#include "sluice/offload/swap_store.h"
#include "src/optim/adam.h"
#include "src/optim/state.h"

namespace sluice::plan {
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

namespace {

// Hands out an extent from its start on.
class Divider {
 public:
  explicit Divider(Extent all) : all_(all) {}

  Extent take(DType dtype, int64_t elements) {
    return all_.view(dtype, elements, std::exchange(used_, used_ + (elements * size_of(dtype))));
  }

 private:
  Extent all_;
  int64_t used_ = 0;
};

Job update_job(Divider& values, Divider& state, int64_t parameters, StateFormat format) {
  using optim::StatePart;
  const optim::StoredTypes master = optim::stored_types(StatePart::kMaster, format, DType::kBf16);
  const optim::StoredTypes moment =
      optim::stored_types(StatePart::kFirstMoment, format, DType::kBf16);
  const auto of_state = [&](std::optional<DType> dtype, int64_t group) {
    const Extent part = dtype ? state.take(*dtype, parameters / group) : Extent();
    return Operand{part, part, /*read_ahead=*/true, group};
  };
  const Extent weights = values.take(DType::kBf16, parameters);
  return {.operands = {{weights, weights},
                       of_state(master.companion, 1),
                       of_state(moment.values, 1),
                       of_state(moment.values, 1),
                       {.from = values.take(DType::kBf16, parameters)},
                       of_state(moment.companion, moment.group),
                       of_state(moment.companion, moment.group)},
          .sites = Job::Sites::kEither,
          .kernel = [format](std::span<const Buffer> chunks, int64_t /*first*/, Stream& stream) {
            optim::AdamStep step{.lr = 1e-5};
            step.config.state = format;
            optim::adam_update(step,
                               {.weights = chunks[0],
                                .remainder = chunks[1],
                                .first_moment = chunks[2],
                                .second_moment = chunks[3],
                                .gradient = chunks[4],
                                .first_scales = chunks[5],
                                .second_scales = chunks[6]},
                               stream);
          }};
}

}  // namespace

double measure_update(Device& device, const UpdateTrial& trial) {
  const int64_t parameters = trial.units * trial.unit_parameters;
  const auto arena = [&](Tier tier, int64_t bytes) {
    return Arena(device, tier, bytes, trial.lanes.host_lanes);
  };
  const Arena values = arena(Tier::kHost, 2 * size_of(DType::kBf16) * parameters);
  const Arena host_state =
      arena(Tier::kHost, trial.store == nullptr ? kStateBytesPerParameter * parameters : 0);
  const Arena host_staging = arena(Tier::kHost, trial.lanes.staging_bytes(Tier::kHost));
  const Arena device_staging = arena(Tier::kDevice, trial.lanes.staging_bytes(Tier::kDevice));
  // About 0.01 in bf16. With no gradient the moments would decay to subnormals, which are slow.
  std::memset(values.extent().memory().data, 0x3C, values.extent().bytes());

  Divider free_values(values.extent());
  Divider free_state(trial.store != nullptr ? trial.store->extent() : host_state.extent());
  std::vector<Job> jobs(trial.units);
  for (Job& job : jobs)
    job = update_job(free_values, free_state, trial.unit_parameters, trial.state);

  Pipeline lanes("update", device, trial.lanes, host_staging.extent(), device_staging.extent(),
                 trial.store);
  return static_cast<double>(parameters) * runs_per_second(trial.seconds, [&] {
           std::vector<Event> done;
           done.reserve(jobs.size());
           for (const Job& job : jobs) done.push_back(lanes.submit(job));
           Event::all_of(done).wait();
         });
}

namespace {

constexpr int64_t kRequestBytes = SwapStore::kStripeBytes;
constexpr int64_t kDepth = 32;

// A port with a buffer for each request in flight. What a request reads is never looked at, and is
// as good to write as what it replaces, so buffers are reused without waiting.
class Driver {
 public:
  Driver(SwapStore& store, int64_t depth)
      : disk_(store.extent()),
        depth_(depth),
        memory_(map_host_memory(depth * kRequestBytes)),
        buffers_{memory_.get(), depth * kRequestBytes},
        port_(store.open_port(buffers_)) {
    const RandomKey key(0);
    for (int64_t i = 0; i < buffers_.bytes() / size_of(DType::kFp32); ++i) {
      buffers_.as<uint32_t>()[i] = from_bits<uint32_t>(1.0F) | (key.bits(i) & 0x7FFFFFU);
    }
  }

  void read(int64_t request) { port_.read(range(request), next_buffer()); }
  void write(int64_t request) { port_.write(range(request), next_buffer()); }
  void finish() { port_.finish(); }

 private:
  Extent range(int64_t request) const {
    return disk_.slice(request * kRequestBytes, kRequestBytes);
  }
  Buffer next_buffer() {
    return buffers_.slice(started_++ % depth_ * kRequestBytes, kRequestBytes);
  }

  Extent disk_;
  int64_t depth_;
  int64_t started_ = 0;
  MemoryHandle memory_;
  Buffer buffers_;
  SwapStore::Port port_;
};

struct Pass {
  int64_t requests = 0;
  double bytes_per_second = 0;
};

// Calls `start(driver, request)` for the requests in order, until they or the seconds run out.
template <class Start>
Pass run_pass(std::vector<Driver>& drivers, int64_t requests, double seconds, Start start) {
  const double began = seconds_now();
  std::atomic<int64_t> next = 0;
  std::vector<std::future<void>> threads;
  threads.reserve(drivers.size());
  for (Driver& driver : drivers) {
    threads.push_back(std::async(std::launch::async, [&] {
      for (int64_t request = next++; request < requests; request = next++) {
        start(driver, request);
        if (seconds_now() - began > seconds) break;
      }
      driver.finish();
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  const int64_t done = std::min(next.load(), requests);
  return {done, static_cast<double>(done * kRequestBytes) / (seconds_now() - began)};
}

}  // namespace

double DiskRates::round_trip() const {
  return std::max(together, 2 / ((1 / read) + (1 / rewrite)));
}

DiskRates measure_disk(SwapStore& store, double seconds) {
  // A ring for each disk; or, with no io_uring, a thread for each request.
  const bool rings = store.method() == IoMethod::kIoUring;
  std::vector<Driver> drivers;
  while (std::ssize(drivers) < (rings ? store.folders() : kDepth)) {
    drivers.emplace_back(store, rings ? kDepth : 1);
  }
  const auto read = [](Driver& driver, int64_t request) { driver.read(request); };
  const auto write = [](Driver& driver, int64_t request) { driver.write(request); };

  const Pass first = run_pass(drivers, store.extent().bytes() / kRequestBytes, seconds, write);
  const auto rate_of = [&](const auto& start) {
    return run_pass(drivers, first.requests, 2 * seconds, start).bytes_per_second;
  };
  const auto read_and_write = [&](Driver& driver, int64_t request) {
    driver.read(request);
    driver.write((request + (first.requests / 2)) % first.requests);
  };
  return {.first_write = first.bytes_per_second,
          .read = rate_of(read),
          .rewrite = rate_of(write),
          .together = 2 * rate_of(read_and_write)};
}

}  // namespace sluice::plan
