// Sluice's use of MPI.
#pragma once

#include <array>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include <mpi.h>

#include "dist/transport.h"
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

// MPI, from its start to its end.
//
// No MPI call blocks in between. Waits are polled, so they leave the core to others, can have a
// deadline, and let threads take turns under one lock, which is all MPI_THREAD_SERIALIZED asks.
class MpiSession final : public Transport {
 public:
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
  ~MpiSession() override;

  MPI_Comm communicator() const { return communicator_; }
  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::vector<int> node_ranks() const override { return node_ranks_; }
  void exchange(const Channel& channel, std::span<const Buffer> to,
                std::span<const Buffer> from) override;
  void abort(int exit_status) override;

  // Runs `calls`, MPI calls that do not wait, in their turn. After a failed exchange it does
  // nothing.
  template <class Calls>
  void if_intact(const Calls& calls) {
    const std::lock_guard lock(mutex_);
    if (!broken_) calls();
  }

 private:
  template <class Post>
  void complete(const Channel& channel, const Post& post);

  void meet_ranks();

  MPI_Comm communicator_ = MPI_COMM_WORLD;  // any other is a duplicate
  int rank_ = 0;
  int size_ = 1;
  std::vector<int> node_ranks_;

  std::mutex mutex_;  // held over every MPI call
  // Requests were left open, and their buffers may be gone: MPI must make no more progress.
  bool broken_ = false;
};

}  // namespace sluice
