#include "dist/mailbox.h"

#include <cstring>
#include <span>
#include <tuple>
#include <vector>

#include "dist/mpi_session.h"

namespace sluice {

struct Mailbox::Slot {
  bool settled(MPI_Status* status = MPI_STATUS_IGNORE) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, status), "look after a letter");
    return done != 0;
  }
  int size() const { return narrow<int>(bytes.size()); }

  std::vector<std::byte> bytes;
  MPI_Request request = MPI_REQUEST_NULL;
};

Mailbox::Mailbox(MpiSession& session, int64_t letter_bytes)
    : session_(session),
      tag_(session.open_channel().tag),
      slots_(std::make_unique<Slot[]>(session.size())) {
  for (int rank = 0; rank < session_.size(); ++rank) slots_[rank].bytes.resize(letter_bytes);
  session_.if_intact([&] { listen(); });
}

Mailbox::~Mailbox() {
  session_.if_intact([&] {
    MPI_Cancel(&slots_[session_.rank()].request);
    int done = 0;
    bool all_done = true;
    for (Slot& slot : std::span(slots_.get(), session_.size())) {
      all_done &= MPI_Test(&slot.request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done != 0;
    }
    // A letter under way cannot be called back, so MPI keeps its memory for good.
    if (!all_done) std::ignore = slots_.release();
  });
}

bool Mailbox::post(int target, Buffer letter) {
  Slot& out = slots_[target];
  check(target != session_.rank() && letter.bytes() == out.size(), "a misaddressed letter");
  bool posted = false;
  session_.if_intact([&] {
    if (!out.settled()) return;
    std::memcpy(out.bytes.data(), letter.data, out.size());
    check_mpi(MPI_Isend(out.bytes.data(), out.size(), MPI_BYTE, target, tag_,
                        session_.communicator(), &out.request),
              "send a letter");
    posted = true;
  });
  return posted;
}

bool Mailbox::all_left() {
  bool left = true;
  session_.if_intact([&] {
    for (int rank = 0; rank < session_.size(); ++rank) {
      if (rank != session_.rank() && !slots_[rank].settled()) left = false;
    }
  });
  return left;
}

std::optional<int> Mailbox::collect(Buffer letter) {
  Slot& in = slots_[session_.rank()];
  check(letter.bytes() == in.size(), "room for a letter of ", letter.bytes(), " bytes");
  std::optional<int> sender;
  session_.if_intact([&] {
    MPI_Status status{};
    if (!in.settled(&status)) return;
    std::memcpy(letter.data, in.bytes.data(), in.size());
    sender = status.MPI_SOURCE;
    listen();
  });
  return sender;
}

void Mailbox::listen() {
  Slot& in = slots_[session_.rank()];
  check_mpi(MPI_Irecv(in.bytes.data(), in.size(), MPI_BYTE, MPI_ANY_SOURCE, tag_,
                      session_.communicator(), &in.request),
            "await a letter");
}

}  // namespace sluice
