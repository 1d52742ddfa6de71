#include "src/plan/probe/disk.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/core/random.h"

namespace sluice {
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

}  // namespace sluice
