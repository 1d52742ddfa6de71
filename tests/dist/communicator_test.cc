// The contract of Communicator, for every back end. World::connect() gives a group of one when this
// runs alone, and MPI or NCCL under mpirun.

#include "sluice/dist/communicator.h"

#include <algorithm>
#include <map>
#include <vector>

#include <gmock/gmock.h>

#include "core/host_stream.h"
#include "dist/communicators.h"
#include "dist/watchdog.h"
#include "tests/dist/test_world.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"

#ifdef SLUICE_WITH_CUDA
#endif

namespace sluice {
namespace {

// Elements a rank. The last takes MPI several rounds, the final one short.
constexpr std::array<int64_t, 5> kCounts{0, 1, 7, 1031, 1'200'007};

enum class Backend : uint8_t { kCpu, kCuda, kNcclAlone };

std::ostream& operator<<(std::ostream& out, Backend backend) {
  return out << std::array{"cpu", "cuda", "nccl_alone"}.at(static_cast<size_t>(backend));
}

// What `rank` contributes at `index`: small whole numbers, whose sums are exact in every type.
int64_t sample(int rank, int64_t index) {
  return static_cast<int64_t>(RandomKey(rank).bits(index) % 2001) - 1000;
}

template <class T, class Function>
std::vector<T> tabulate(int64_t count, const Function& function) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(function(i));
  return values;
}

class CommunicatorTest : public testing::TestWithParam<Backend>, public Bench {
 public:
  static void TearDownTestSuite() { connections().clear(); }

 protected:
  void SetUp() override {
    if (GetParam() != Backend::kCpu) SLUICE_NEEDS_GPU();
    const DeviceKind kind = GetParam() == Backend::kCpu ? DeviceKind::kCpu : DeviceKind::kCuda;
    open(world().open_device(kind));
    Connection& connection = connections()[GetParam()];
    if (connection.group) return;
    connection.device = world().open_device(kind);
    connection.group = connect(*connection.device);
  }

  static Communicator& group() { return *connections().at(GetParam()).group; }
  static int rank() { return group().rank(); }
  static int size() { return group().size(); }

  static Buffer own_slice(Buffer whole) {
    const int64_t count = whole.elements / size();
    return whole.slice(rank() * count, count);
  }

  static int64_t reduced(int64_t index, Reduction reduction) {
    int64_t result = sample(0, index);
    for (int peer = 1; peer < size(); ++peer) {
      const int64_t value = sample(peer, index);
      result = reduction == Reduction::kSum ? result + value : std::max(result, value);
    }
    return result;
  }

  template <class T>
  Buffer upload_samples(int64_t count) {
    return upload(tabulate<T>(count, [own = rank()](int64_t i) { return sample(own, i); }));
  }

  template <class T, class Function>
  void expect_values(Buffer buffer, const Function& expected) {
    EXPECT_EQ(download<T>(buffer), tabulate<T>(buffer.elements, expected))
        << "on rank " << rank() << ", with " << buffer.elements << " " << name_of(buffer.dtype);
  }

  template <class T>
  void check_all_gather(int64_t count, bool in_place) {
    const Buffer whole = allocate(count * size(), dtype_of<T>());
    Buffer shard = upload_samples<T>(count);
    if (in_place) {
      group().stream().copy(own_slice(whole), shard);
      shard = own_slice(whole);
    }
    group().all_gather(whole, shard).wait();
    expect_values<T>(whole, [&](int64_t i) { return sample(narrow<int>(i / count), i % count); });
  }

  template <class T>
  void check_reduce_scatter(int64_t count, bool in_place) {
    const Buffer whole = upload_samples<T>(count * size());
    const Buffer shard = in_place ? own_slice(whole) : upload(std::vector<T>(count, 99));
    group().reduce_scatter(shard, whole).wait();
    expect_values<T>(
        shard, [first = rank() * count](int64_t i) { return reduced(first + i, Reduction::kSum); });
    if (!in_place) expect_values<T>(whole, [own = rank()](int64_t i) { return sample(own, i); });
  }

  template <class T>
  void check_all_reduce(int64_t count, Reduction reduction) {
    const Buffer values = upload_samples<T>(count);
    group().all_reduce(values, reduction).wait();
    expect_values<T>(values, [&](int64_t i) { return reduced(i, reduction); });
  }

 private:
  struct Connection {
    std::unique_ptr<Device> device;
    std::shared_ptr<Communicator> group;
  };

  // The tests share them, because NCCL takes seconds to connect.
  static std::map<Backend, Connection>& connections() {
    static std::map<Backend, Connection> instance;
    return instance;
  }

  static std::shared_ptr<Communicator> connect(Device& device) {
#ifdef SLUICE_WITH_CUDA
    if (GetParam() == Backend::kNcclAlone) {
      const auto alone =
          make_solo_communicator(std::make_unique<HostStream>(HostStream::Runs::kOnCaller));
      return make_nccl_communicator(*alone, device.make_stream("collectives"));
    }
#endif
    return world().connect(device);
  }
};

INSTANTIATE_TEST_SUITE_P(, CommunicatorTest,
                         testing::Values(Backend::kCpu, Backend::kCuda, Backend::kNcclAlone),
                         testing::PrintToStringParamName());

// watched_job.cc has the jobs that hang.
TEST_P(CommunicatorTest, StaysHealthyUnderAWatchdog) {
  const Buffer values = upload<int32_t>({1});
  const int64_t before = group().joined();
  {
    Watchdog watchdog(world(), std::chrono::minutes(2));
    watchdog.watch(device(), group());
    const Event summed = group().all_reduce(values, Reduction::kSum);
    watchdog.track("all-reduce", summed);
    summed.wait();
  }
  EXPECT_THAT(download<int32_t>(values), testing::ElementsAre(size()));
  EXPECT_NO_THROW(group().check_health());
  if (size() > 1) {
    EXPECT_EQ(group().joined(), before + 1);
  }
}

TEST_P(CommunicatorTest, KnowsItsRanksAndDevice) {
  const bool alone = GetParam() == Backend::kNcclAlone;
  EXPECT_EQ(rank(), alone ? 0 : world().rank());
  EXPECT_EQ(size(), alone ? 1 : world().size());
  EXPECT_EQ(group().stream().kind(), device().kind());
}

TEST_P(CommunicatorTest, AllGather) {
  for (const bool in_place : {false, true}) {
    for (const int64_t count : kCounts) check_all_gather<uint16_t>(count, in_place);
    check_all_gather<uint8_t>(13, in_place);
    check_all_gather<double>(13, in_place);
  }
}

TEST_P(CommunicatorTest, ReduceScatter) {
  for (const bool in_place : {false, true}) {
    for (const int64_t count : kCounts) check_reduce_scatter<float>(count, in_place);
    check_reduce_scatter<double>(13, in_place);
    check_reduce_scatter<int32_t>(13, in_place);
    check_reduce_scatter<int64_t>(13, in_place);
  }
}

TEST_P(CommunicatorTest, AllReduce) {
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMax}) {
    for (const int64_t count : kCounts) check_all_reduce<double>(count, reduction);
    check_all_reduce<float>(13, reduction);
    check_all_reduce<int32_t>(13, reduction);
    check_all_reduce<int64_t>(13, reduction);
  }
}

TEST_P(CommunicatorTest, Broadcast) {
  for (int root = 0; root < size(); ++root) {
    for (const int64_t count : kCounts) {
      const Buffer values = upload_samples<uint16_t>(count);
      group().broadcast(values, root).wait();
      expect_values<uint16_t>(values, [&](int64_t i) { return sample(root, i); });
    }
  }
}

TEST_P(CommunicatorTest, AllToAllInEverySubgroup) {
  for (int subgroup_size = 1; subgroup_size <= size(); ++subgroup_size) {
    if (size() % subgroup_size != 0) continue;
    const int leader = rank() / subgroup_size * subgroup_size;
    for (const int64_t count : kCounts) {
      if (leader > 0 && count % 2 == 1) continue;  // subgroups need not keep in step
      const Buffer to = allocate(count * subgroup_size, DType::kInt16);
      group().all_to_all(to, upload_samples<int16_t>(count * subgroup_size), subgroup_size).wait();
      expect_values<int16_t>(to, [count, leader, first = (rank() - leader) * count](int64_t i) {
        return sample(leader + narrow<int>(i / count), first + (i % count));
      });
    }
  }
}

TEST_P(CommunicatorTest, ExchangesUnevenAndEmptyParts) {
  const auto count = [](int from, int to) -> int64_t { return (from + (2 * to)) % 3 * 700'001; };
  std::vector<Buffer> to(size());
  std::vector<Buffer> from(size());
  for (int peer = 0; peer < size(); ++peer) {
    to[peer] = allocate(count(peer, rank()) + (peer == rank() ? 5 : 0), DType::kInt16);
    from[peer] = upload_samples<int16_t>(count(rank(), peer) + (peer == rank() ? 5 : 0));
  }
  group().exchange(to, from).wait();
  for (int peer = 0; peer < size(); ++peer)
    expect_values<int16_t>(to[peer], [peer](int64_t i) { return sample(peer, i); });
}

TEST_P(CommunicatorTest, SumsThatRoundGiveTheSameBitsEveryTimeAndOnEveryRank) {
  const auto value = [](int peer, int64_t i) { return RandomKey(peer).normal(i); };
  const auto inputs = tabulate<float>(10'007, [&](int64_t i) { return value(rank(), i); });
  const Buffer first = upload(inputs);
  const Buffer second = upload(inputs);
  group().all_reduce(first, Reduction::kSum);
  group().all_reduce(second, Reduction::kSum);
  group().broadcast(second, 0).wait();
  EXPECT_EQ(download<float>(first), download<float>(second));

  if (GetParam() != Backend::kCpu) return;
  expect_values<float>(first, [&](int64_t i) {
    float in_rank_order = value(0, i);
    for (int peer = 1; peer < size(); ++peer) in_rank_order += value(peer, i);
    return in_rank_order;
  });
}

// Each round reads what the last one wrote, and only events order them, under random delays.
TEST_P(CommunicatorTest, FollowsItsStreamAndSignalsThroughItsEvents) {
  constexpr int64_t kCount = 257;
  constexpr int kRounds = 12;
  const Buffer result = upload(std::vector<int64_t>(kCount * size(), 1));
  const Buffer input = allocate(result.elements, DType::kInt64);
  const Buffer shard = allocate(kCount, DType::kInt64);
  int64_t expected = 1;
  for (int round = 0; round < kRounds; ++round) {
    stream().copy(input, result);
    stream().fill(result, kPoisonByte);
    group().stream().wait(stream().record());
    group().reduce_scatter(shard, input);
    stream().wait(group().all_gather(result, shard));
    expected *= size();
  }
  expect_values<int64_t>(result, [&](int64_t /*i*/) { return expected; });
}

TEST_P(CommunicatorTest, RefusesBadArgumentsBeforeItCommunicates) {
  const Buffer both = allocate(4 * size() + 1, DType::kFp32);
  const Buffer whole = both.slice(0, 4 * size());
  const Buffer shard = allocate(4, DType::kFp32);
  EXPECT_THAT([&] { group().all_gather(whole, shard.slice(0, 3)); }, throws<Error>("do not make"));
  EXPECT_THAT([&] { group().all_gather(whole, shard.view(DType::kInt32, 4)); },
              throws<Error>("mixes fp32 and int32"));
  EXPECT_THAT([&] { group().reduce_scatter(both.slice(1, 4), whole); }, throws<Error>("overlaps"));
  EXPECT_THAT([&] { group().all_reduce(shard.view(DType::kBf16, 8), Reduction::kSum); },
              throws<Error>("cannot reduce bf16"));
  EXPECT_THAT([&] { group().broadcast(shard, size()); }, throws<Error>("from rank"));
  EXPECT_THAT([&] { group().all_to_all(whole, whole, size()); }, throws<Error>("overlap"));
  check_all_reduce<float>(3, Reduction::kSum);
}

TEST_P(CommunicatorTest, MovesMoreBytesThanAnIntCounts) {
  if (size() != 2) GTEST_SKIP() << "takes 2 GiB a rank, so it runs with two ranks only";
  const Buffer values = allocate((2 * kGiB) + 3, DType::kByte);
  const Buffer tail = values.slice(values.elements - 5, 5);
  if (rank() == 0) group().stream().fill(tail, 42);
  group().broadcast(values, 0).wait();
  EXPECT_THAT(download<uint8_t>(tail), testing::Each(42));
}

}  // namespace
}  // namespace sluice
