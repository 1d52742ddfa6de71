#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "dist/mpi_session.h"
#include "sluice/core/buffer.h"

namespace sluice {

// Small letters of one size between ranks, in order. No call waits, so a peer may be stopped or
// gone. Once the session has failed, nothing comes or goes. For one thread at a time.
class Mailbox {
 public:
  // Opens a channel of `session`, which must outlive it.
  Mailbox(MpiSession& session, int64_t letter_bytes);
  ~Mailbox();

  // Sends a copy of `letter`. False, and sends nothing, while the last one to `target` has not
  // left.
  bool post(int target, Buffer letter);
  bool all_left();
  // Fills `letter` with the next one that has come, if any, and returns its sender.
  std::optional<int> collect(Buffer letter);

 private:
  struct Slot;
  void listen();

  MpiSession& session_;
  int tag_;
  std::unique_ptr<Slot[]> slots_;  // outgoing, by rank; this rank's own holds the incoming letter
};

}  // namespace sluice
