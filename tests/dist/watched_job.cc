// watched_job WAY RANK: a job under a watchdog, in which one rank misbehaves in step 3.

#include <csignal>
#include <string>
#include <thread>

#include "core/host_stream.h"
#include "dist/watchdog.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeout = 1s;
constexpr auto kForEver = 1h;

// Only its health is ever asked for.
class BrokenGroup final : public Communicator {
 public:
  void check_health() const override { throw Error("the link is down"); }

  int rank() const override { return 0; }
  int size() const override { return 1; }
  Stream& stream() override { return stream_; }
  Event all_gather(Buffer /*whole*/, Buffer /*shard*/) override { return {}; }
  Event reduce_scatter(Buffer /*shard*/, Buffer /*whole*/) override { return {}; }
  Event all_reduce(Buffer /*values*/, Reduction /*reduction*/) override { return {}; }
  Event broadcast(Buffer /*values*/, int /*root*/) override { return {}; }
  Event exchange(std::span<const Buffer> /*to*/, std::span<const Buffer> /*from*/) override {
    return {};
  }

 private:
  HostStream stream_{HostStream::Runs::kOnCaller};
};

// Takes three timeouts. It shows progress by notes for one half, and by events for the other.
void work_slowly(Watchdog& watchdog) {
  constexpr int kPieces = 15;
  for (int piece = 0; piece < kPieces; ++piece) {
    watchdog.note(3, "exporting");
    std::this_thread::sleep_for(100ms);
  }
  const std::vector<Promise> pieces(kPieces);
  for (const Promise& piece : pieces) watchdog.track("write", piece.event());
  for (const Promise& piece : pieces) {
    std::this_thread::sleep_for(100ms);
    piece.finish();
  }
}

void misbehave(const std::string& way, Watchdog& watchdog, Device& device) {
  if (way == "slow") return work_slowly(watchdog);
  if (way == "throw") throw Error("the disk is full");

  watchdog.note(3, "reading a batch");
  const BrokenGroup broken;
  if (way == "break") watchdog.watch(device, broken);
  if (way == "hang") {
    watchdog.track("fetch", {});
    watchdog.track("update", Promise().event());
    watchdog.track("store", Promise().event());
  }
  if (way == "stop") {
    std::this_thread::sleep_for(300ms);  // for a heartbeat with that note
    check(std::raise(SIGSTOP) == 0, "cannot stop");
  }
  std::this_thread::sleep_for(kForEver);
}

void train(World& world, const std::string& way, int culprit) {
  const auto device = world.open_device(DeviceKind::kCpu);
  const auto group = world.connect(*device);
  Watchdog watchdog(world, kTimeout);
  watchdog.watch(*device, *group);
  watchdog.set_last_action(
      [&](const std::string& /*message*/) { log::warning("last action on rank ", world.rank()); });

  for (int step = 1; step <= 4; ++step) {
    watchdog.note(step, "training");
    if (step == 3 && world.rank() == culprit) misbehave(way, watchdog, *device);
    double value = 0;
    const Event summed = group->all_reduce({&value, 1, DType::kFp64}, Reduction::kSum);
    watchdog.track("all-reduce", summed);
    summed.wait();
  }
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  sluice::World world;
  try {
    sluice::train(world, argv[1], std::stoi(argv[2]));
  } catch (const std::exception& error) {
    sluice::log::error(error.what());
    world.abort(1);
  }
}
