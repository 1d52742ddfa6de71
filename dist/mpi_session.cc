#include "dist/mpi_session.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <thread>

#include "sluice/core/error.h"
#include "sluice/core/log.h"
#include "sluice/dist/borrow.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;
using Requests = std::vector<MPI_Request>;

std::vector<int> find_node_ranks(MPI_Comm all, int rank) {
  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node),
            "group the ranks by node");
  int count = 0;
  check_mpi(MPI_Comm_size(node, &count), "count this node's ranks");
  std::vector<int> ranks(count);
  check_mpi(MPI_Allgather(&rank, 1, MPI_INT, ranks.data(), 1, MPI_INT, node),
            "list this node's ranks");
  check_mpi(MPI_Comm_free(&node), "free a communicator");
  return ranks;
}

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

bool all_done(Requests& requests) {
  int done = 0;
  check_mpi(MPI_Testall(narrow<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
            "exchange data with the other ranks");
  return done != 0;
}

// A peer that is ready answers within microseconds. One that is late may need this very core, so
// the wait turns to sleep, in pauses that add little to the time already lost.
void pause(std::chrono::nanoseconds waited) {
  if (waited < 200us) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 16, 20us, 1ms));
  }
}

}  // namespace

// Runs `post`, which starts requests, and polls them until they are done.
template <class Post>
void MpiSession::complete(const Channel& channel, const Post& post) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  const auto require_intact = [this] {
    if (broken_) throw Error("the other ranks cannot be reached after an earlier failure");
  };
  try {
    require_intact();
    Requests requests = post();
    while (!all_done(requests)) {
      const Clock::time_point now = Clock::now();
      if (now > channel.deadline.load()) throw Error("gave up waiting for the other ranks");
      lock.unlock();
      pause(now - start);
      lock.lock();
      require_intact();
    }
  } catch (...) {
    broken_ = true;
    throw;
  }
}

bool MpiSession::launched() {
  // Set by Open MPI; by MPICH's Hydra and `srun --mpi=pmi2`; by `srun --mpi=pmix`.
  constexpr std::array kVariables{"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"};
  return std::ranges::any_of(kVariables,
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

MpiSession::MpiSession() {
  int provided = MPI_THREAD_SINGLE;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "start");
  if (provided < MPI_THREAD_SERIALIZED) {
    throw Error("this MPI library does not offer MPI_THREAD_SERIALIZED. Build Sluice with one ",
                "that supports threads");
  }
  meet_ranks();
}

MpiSession::MpiSession(MPI_Comm borrowed) {
  int provided = MPI_THREAD_SINGLE;
  if (mpi_is_running()) check_mpi(MPI_Query_thread(&provided), "tell its support for threads");
  if (provided < MPI_THREAD_SERIALIZED) {
    throw InputError("Sluice calls MPI from threads of its own. Call MPI_Init_thread first, with ",
                     "MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE");
  }
  if (borrowed == MPI_COMM_NULL) {
    throw InputError("the communicator is MPI_COMM_NULL; expected one that this rank belongs to");
  }
  check_mpi(MPI_Comm_dup(borrowed, &communicator_), "duplicate the communicator");
  meet_ranks();
}

void MpiSession::meet_ranks() {
  check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN), "set its error handler");
  check_mpi(MPI_Comm_rank(communicator_, &rank_), "find this rank");
  check_mpi(MPI_Comm_size(communicator_, &size_), "count the ranks");
  node_ranks_ = find_node_ranks(communicator_, rank_);
}

MpiSession::~MpiSession() {
  if (communicator_ != MPI_COMM_WORLD) {
    if (mpi_is_running() && !broken_) MPI_Comm_free(&communicator_);
    return;
  }
  // MPI_Finalize waits for every rank without limit, so it is entered only once all have come.
  Channel farewell;
  if (std::uncaught_exceptions() > 0) farewell.deadline = Clock::now() + kGrace;
  try {
    complete(farewell, [this] {
      Requests barrier(1);
      check_mpi(MPI_Ibarrier(communicator_, barrier.data()), "meet the other ranks");
      return barrier;
    });
#ifdef MPICH
    // With UCX over TCP, a rank that is still polling answers the first one's farewell, and then
    // waits for ever for the answer to its own. So all must have stopped polling.
    std::this_thread::sleep_for(250ms);
#endif
    check_mpi(MPI_Finalize(), "finalize");
  } catch (const std::exception& problem) {
    log::warning("rank ", rank_, " leaves without finalizing MPI: ", problem.what());
  }
}

void MpiSession::exchange(const Channel& channel, std::span<const Buffer> to,
                          std::span<const Buffer> from) {
  complete(channel, [&] {
    Requests requests;
    // Every rank starts with another peer, so that they do not all queue at rank 0.
    for (int distance = 1; distance < size_; ++distance) {
      const int source = (rank_ + size_ - distance) % size_;
      const int target = (rank_ + distance) % size_;
      if (const Buffer in = to[source]; !in.empty()) {
        check_mpi(MPI_Irecv(in.data, narrow<int>(in.bytes()), MPI_BYTE, source, channel.tag,
                            communicator_, &requests.emplace_back()),
                  "receive");
      }
      if (const Buffer out = from[target]; !out.empty()) {
        check_mpi(MPI_Isend(out.data, narrow<int>(out.bytes()), MPI_BYTE, target, channel.tag,
                            communicator_, &requests.emplace_back()),
                  "send");
      }
    }
    return requests;
  });
}

void MpiSession::abort(int exit_status) {
  // MPI may wait for a launcher that this rank is cut off from, and so would hold its GPU for ever.
  std::thread([exit_status] {
    std::this_thread::sleep_for(5s);
    std::_Exit(exit_status);
  }).detach();
  const std::lock_guard lock(mutex_);
  MPI_Abort(communicator_, exit_status);
}

World borrow_world(MPI_Comm communicator) {
  return World(std::make_unique<MpiSession>(communicator));
}

}  // namespace sluice
