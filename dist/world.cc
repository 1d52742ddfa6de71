#include "sluice/dist/world.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/host.h"
#include "core/host_stream.h"
#include "dist/communicators.h"
#include "dist/launch.h"
#include "dist/mpi_session.h"
#include "dist/topology.h"
#include "dist/versions.h"
#include "dist/warning_relay.h"
#include "sluice/core/error.h"
#include "sluice/core/log.h"

namespace sluice {
namespace {

enum class Outcome : uint8_t { kDone, kBadInput, kFailed };
struct Report {
  Outcome outcome;
  bool has_warnings;
};

// The mark of an error that every rank has thrown.
struct Everywhere {};

template <class Base>
struct Shared final : Base, Everywhere {
  using Base::Base;
};

// Every rank's `value`, in rank order.
template <class T>
std::vector<T> gather(Communicator& group, T value) {
  static_assert(std::is_trivially_copyable_v<T>);
  constexpr int64_t kBytes = sizeof(T);
  std::vector<T> values(group.size());
  group.all_gather({values.data(), group.size() * kBytes}, {&value, kBytes}).wait();
  return values;
}

std::optional<uint64_t> chaos_seed(int rank) {
  const char* variable = std::getenv("SLUICE_TEST_CHAOS");
  if (variable == nullptr) return std::nullopt;
  const std::string_view text = variable;
  uint64_t seed = 0;
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), seed);
  if (problem != std::errc{} || end != text.end()) {
    throw InputError("SLUICE_TEST_CHAOS is \"", text, "\"; expected a whole number from 0 up");
  }
  return RandomKey(seed).bits(rank);  // ranks that paused in step would hide races between them
}

// The line of `text` that holds the byte at `position`, cut to what a message has room for.
std::string_view line_at(std::string_view text, size_t position) {
  constexpr size_t kContext = 60;
  const size_t line = text.substr(0, position).rfind('\n') + 1;  // npos wraps to 0
  const size_t first = std::max(line, position - std::min(position, kContext));
  const size_t end = std::min(text.find('\n', position), position + kContext);
  return text.substr(first, end - first);
}

// OpenMP's variable may be a list, whose first number is for the outermost level.
int thread_limit() {
  const char* variable = std::getenv("OMP_NUM_THREADS");
  const std::string_view text = variable != nullptr ? variable : "";
  int limit = 0;
  std::from_chars(text.begin(), text.end(), limit);
  // torchrun sets it to 1 unasked, which would leave a rank's update a single core.
  if (limit == 1 && std::getenv("TORCHELASTIC_RUN_ID") != nullptr) limit = 0;
  return limit > 0 ? limit : std::numeric_limits<int>::max();
}

bool may_share_gpu() { return std::getenv("SLUICE_TEST_SHARE_GPU") != nullptr; }

std::unique_ptr<MpiSession> start_mpi_if_launched() {
  // First, because changing the environment is not safe once MPI has started its threads.
  if (may_share_gpu()) pose_as_separate_host();
  return MpiSession::launched() ? std::make_unique<MpiSession>() : nullptr;
}

// A GPU that cannot be used is then an error, since the CPU would waste the whole allocation.
DeviceKind agree_on_kind(Communicator& group) {
  const bool has_gpu = Device::count_gpus() > 0 || has_nvidia_devices();
  return std::ranges::max(gather(group, has_gpu ? 1 : 0)) > 0 ? DeviceKind::kCuda
                                                              : DeviceKind::kCpu;
}

// The first rank speaks for all.
void warn_of_binding(World& world, Communicator& group) {
  std::optional<std::string> advice;
  world.together([&] {
    // Slurm confines a job to the cores that it asked for, but it could have asked for more.
    const Launcher launcher = find_launcher();
    const Topology machine(launcher == Launcher::kSlurm ? Topology::View::kWholeMachine
                                                        : Topology::View::kOwnCgroup);
    advice = binding_advice(launcher, machine, allowed_cores(), world.local_size(), cpu_quota());
  });
  const std::vector<int> starved = gather(group, advice ? 1 : 0);
  const auto first = std::ranges::find(starved, 1);
  if (first == starved.end()) return;
  const std::string text =
      world.broadcast(advice.value_or(""), narrow<int>(first - starved.begin()));
  if (world.rank() == 0) log::warning(text);
}

// Ranks that the launcher has bound keep to their own cores.
void move_near_gpu(World& world, Communicator& group, std::span<const int> node_ranks, int index) {
  struct Cores {
    CoreMask allowed;
    CoreMask near;
  };
  std::optional<Topology> machine;
  Cores own;
  world.together([&] {
    machine.emplace(Topology::View::kOwnCgroup);
    own = {allowed_cores(),
           index < Device::count_gpus() ? machine->cores_near_gpu(index) : CoreMask()};
  });
  const std::vector<Cores> all = gather(group, own);
  std::vector<CoreMask> near;
  bool are_bound = false;
  for (const int rank : node_ranks) {
    near.push_back(all[rank].near);
    are_bound = are_bound || all[rank].allowed != own.allowed;
  }
  const std::optional<Home> home =
      are_bound ? machine.value().choose_home(own.allowed, own.near)
                : machine.value().deal_cores(own.allowed, near, world.local_rank());
  if (home) machine.value().move_to(*home);
}

std::vector<int> every_rank(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

#ifdef SLUICE_WITH_CUDA
void refuse_shared_gpu(World& world, Communicator& group, int index) {
  GpuId own{};
  world.together([&] { own = gpu_id(index); });
  const std::vector<GpuId> ids = gather(group, own);
  world.together([&] {
    const auto first_user = std::ranges::find(ids, own) - ids.begin();
    if (first_user == world.rank()) return;
    throw InputError("ranks ", first_user, " and ", world.rank(), " would share one GPU: their ",
                     "node has ", world.local_size(), " ranks, and the second sees ",
                     Device::count_gpus(), " GPU(s). Start one rank for each GPU, or set ",
                     "train.device=cpu");
  });
  if (world.local_size() > 1 && Device::count_gpus() == 1) {
    log::warning(
        "each rank sees only its own GPU, so NCCL cannot use the links to the others, and ",
        "may fail with `invalid device ordinal`. Under Slurm, ask for --gpus-per-node ",
        "instead of --gpus-per-task, or use launch/train.sbatch");
  }
}
#endif

}  // namespace

struct World::State {
  std::unique_ptr<Communicator> host_group(const std::vector<int>& members,
                                           std::unique_ptr<Stream> stream) const {
    if (members.size() == 1) return make_solo_communicator(std::move(stream));
    return make_host_communicator(*transport, members, std::move(stream));
  }
  std::unique_ptr<Communicator> blocking_group(const std::vector<int>& members) const {
    return host_group(members, std::make_unique<HostStream>(HostStream::Runs::kOnCaller));
  }

  void divide_cores() {
    const std::vector<CoreMask> masks = gather(*agreements, allowed_cores());
    std::vector<CoreMask> on_node;
    on_node.reserve(node_ranks.size());
    for (const int neighbor : node_ranks) on_node.push_back(masks[neighbor]);
    threads =
        std::min(share_of_cores(masks[agreements->rank()], on_node, cpu_quota()), thread_limit());
  }

  std::unique_ptr<Transport> transport;  // null with no launcher
  // Apart from what connect() returns, so an agreement neither queues behind the training's
  // collectives nor fails because their stream has.
  std::unique_ptr<Communicator> agreements;
  std::vector<int> node_ranks{0};
  int threads = 1;
  bool has_opened_device = false;
  std::optional<WarningRelay> relay;
};

World::World() : World(start_mpi_if_launched()) { check_srun_tasks(size(), mpi_version()); }

World::World(std::unique_ptr<Transport> transport) : state_(std::make_unique<State>()) {
  state_->transport = std::move(transport);
  if (state_->transport) state_->node_ranks = state_->transport->node_ranks();
  state_->agreements =
      state_->blocking_group(every_rank(state_->transport ? state_->transport->size() : 1));
  state_->divide_cores();
}

World::~World() = default;

int World::rank() const { return state_->agreements->rank(); }
int World::size() const { return state_->agreements->size(); }

int World::local_rank() const {
  return narrow<int>(std::ranges::find(state_->node_ranks, rank()) - state_->node_ranks.begin());
}

int World::local_size() const { return narrow<int>(state_->node_ranks.size()); }
int World::threads() const { return state_->threads; }

std::unique_ptr<Device> World::open_device(std::optional<DeviceKind> kind, std::optional<int> gpu) {
  if (!kind) kind = agree_on_kind(*state_->agreements);
  const bool on_gpu = kind == DeviceKind::kCuda;
  // A rank that sees all of its node's GPUs takes its turn; one that sees only its own takes that.
  const int index = on_gpu ? gpu.value_or(local_rank() % std::max(1, Device::count_gpus())) : 0;
  if (!std::exchange(state_->has_opened_device, true)) {
    if (state_->transport) warn_of_binding(*this, *state_->agreements);
    // First, so that the driver's threads and buffers follow.
    if (on_gpu) move_near_gpu(*this, *state_->agreements, state_->node_ranks, index);
  }
  std::unique_ptr<Device> device;
  together([&] { device = Device::open(*kind, index, chaos_seed(rank())); });
  state_->divide_cores();
#ifdef SLUICE_WITH_CUDA
  if (on_gpu && !may_share_gpu()) refuse_shared_gpu(*this, *state_->agreements, index);
#endif
  return device;
}

std::shared_ptr<Communicator> World::connect(Device& device) {
  return connect(device, every_rank(size()));
}

std::shared_ptr<Communicator> World::connect(Device& device, const std::vector<int>& members) {
  check(std::ranges::count(members, rank()) == 1, "rank ", rank(), " is not once in its own group");
  std::unique_ptr<Stream> stream = device.make_stream("collectives");
#ifdef SLUICE_WITH_CUDA
  if (device.kind() == DeviceKind::kCuda && members.size() > 1) {
    return make_nccl_communicator(*state_->blocking_group(members), std::move(stream));
  }
#endif
  return state_->host_group(members, std::move(stream));
}

void World::all_reduce(std::span<double> values, Reduction reduction) {
  const Buffer buffer{values.data(), std::ssize(values), DType::kFp64};
  state_->agreements->all_reduce(buffer, reduction).wait();
}

void World::all_gather(Buffer whole, Buffer shard) {
  state_->agreements->all_gather(whole, shard).wait();
}

std::vector<uint64_t> World::all_gather(uint64_t number) {
  return gather(*state_->agreements, number);
}

std::vector<std::string> World::all_gather(const std::string& text) {
  const std::vector<uint64_t> lengths = all_gather(text.size());
  const auto longest = narrow<int64_t>(std::ranges::max(lengths));
  std::string all(longest * size(), '\0');
  all.replace(longest * rank(), text.size(), text);
  const Buffer whole{all.data(), std::ssize(all)};
  all_gather(whole, whole.slice(longest * rank(), longest));
  std::vector<std::string> texts(size());
  for (int peer = 0; peer < size(); ++peer) texts[peer] = all.substr(longest * peer, lengths[peer]);
  return texts;
}

void World::broadcast(Buffer values, int root) {
  state_->agreements->broadcast(values, root).wait();
}

std::string World::broadcast(const std::string& text, int root) {
  int64_t length = std::ssize(text);
  broadcast(Buffer{&length, 1, DType::kInt64}, root);
  std::string result = rank() == root ? text : std::string(length, '\0');
  broadcast(Buffer{result.data(), length}, root);
  return result;
}

void World::together(const std::function<void()>& work) {
  Outcome outcome = Outcome::kDone;
  std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    outcome = bad_input ? Outcome::kBadInput : Outcome::kFailed;
    message = rank() == 0 ? error.what() : str("on rank ", rank(), ": ", error.what());
  }

  std::optional<WarningRelay>& relay = state_->relay;
  const std::vector<Report> reports =
      gather(*state_->agreements, Report{outcome, relay && relay->has_news()});
  if (relay && std::ranges::any_of(reports, &Report::has_warnings)) {
    const std::vector<std::string> news = all_gather(relay->take_news());
    if (rank() == 0) relay->print(news);
  }
  for (int peer = 0; peer < size(); ++peer) {
    const Outcome own = reports[peer].outcome;
    if (own == Outcome::kBadInput) throw Shared<InputError>(broadcast(message, peer));
    if (own == Outcome::kFailed) throw Shared<Error>(broadcast(message, peer));
  }
}

void World::speak_as_one() {
  if (size() > 1 && !state_->relay) state_->relay.emplace(rank());
}

std::string World::on_first_rank(const std::function<std::string()>& work) {
  std::string result;
  together([&] {
    if (rank() == 0) result = work();
  });
  return broadcast(result);
}

void World::require_same(const std::string& text, const std::string& what) {
  const std::string first = broadcast(text);
  together([&] {
    if (text == first) return;
    const size_t position = std::ranges::mismatch(text, first).in1 - text.begin();
    throw InputError(what, " has `", line_at(text, position), "` where rank 0 has `",
                     line_at(first, position), "`. Start all ranks with the same command, in the ",
                     "same folder of a shared file system");
  });
}

bool World::is_shared(const std::exception& error) const {
  return dynamic_cast<const Everywhere*>(&error) != nullptr;
}

Transport* World::transport() const { return state_->transport.get(); }
const Communicator& World::agreements() const { return *state_->agreements; }

void World::abort(int exit_status) {
  state_->relay.reset();
  static_cast<void>(std::fflush(nullptr));
  if (size() > 1) state_->transport->abort(exit_status);
  std::_Exit(exit_status);
}

}  // namespace sluice
