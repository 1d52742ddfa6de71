// Sluice's use of MPI.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include <mpi.h>

#include "sluice/core/buffer.h"
#include "sluice/core/error.h"

namespace sluice {

// Throws unless `status`, which an MPI call returned, says that it succeeded.
inline void check_mpi(int status, const char* operation) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error("MPI failed to ", operation, ": ", std::string_view(text.data(), length));
}

// MPI, from its start to its end, and the one thing that Sluice asks of it: moving host bytes
// between ranks. Thread safe.
//
// No MPI call blocks in between. Waits are polled, so they leave the core to others, can have a
// deadline, and let threads take turns under one lock, which is all MPI_THREAD_SERIALIZED asks.
class MpiSession {
 public:
  using Clock = std::chrono::steady_clock;

  // Messages match only within a channel, in order. One thread at a time may exchange on it.
  struct Channel {
    int tag = 0;
    std::atomic<Clock::time_point> deadline = Clock::time_point::max();  // any thread may move it
  };

  // How long a rank that has failed waits for the others, which may have failed with it.
  static constexpr std::chrono::seconds kGrace{3};

  // Whether mpirun, mpiexec or srun started this process as an MPI rank.
  static bool launched();

  // Starts MPI, which a process can do once.
  MpiSession();
  // Works on a duplicate of `borrowed`, and leaves MPI's start and end to the caller.
  explicit MpiSession(MPI_Comm borrowed);
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  // Waits for the other ranks. After a failure it may give up and leave MPI unfinalized, which
  // makes the launcher end them when this process exits.
  ~MpiSession();

  MPI_Comm communicator() const { return communicator_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  // The ranks on this node, this one included, in order.
  const std::vector<int>& node_ranks() const { return node_ranks_; }

  // All ranks must open their channels in the same order.
  Channel open_channel() { return {.tag = channels_++}; }

  // Receives `to[r]` from every other rank r and sends it `from[r]`, skipping empty buffers. Each
  // must be under 2 GiB. If one exchange throws, so do all later ones.
  void exchange(const Channel& channel, std::span<const Buffer> to, std::span<const Buffer> from);

  // Runs `calls`, MPI calls that do not wait, in their turn. After a failed exchange it does
  // nothing.
  template <class Calls>
  void if_intact(const Calls& calls) {
    const std::lock_guard lock(mutex_);
    if (!broken_) calls();
  }

  [[noreturn]] void abort(int exit_status);

 private:
  template <class Post>
  void complete(const Channel& channel, const Post& post);

  void meet_ranks();

  MPI_Comm communicator_ = MPI_COMM_WORLD;  // any other is a duplicate
  int rank_ = 0;
  int size_ = 1;
  std::vector<int> node_ranks_;
  std::atomic<int> channels_ = 0;

  std::mutex mutex_;  // held over every MPI call
  // Requests were left open, and their buffers may be gone: MPI must make no more progress.
  bool broken_ = false;
};

}  // namespace sluice
