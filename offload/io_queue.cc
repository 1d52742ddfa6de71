#include "sluice/offload/io_queue.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <exception>
#include <system_error>
#include <utility>
#include <vector>

#include <liburing.h>

#include "sluice/core/device.h"
#include "sluice/core/error.h"
#include "sluice/offload/extent.h"

namespace sluice {
namespace {

std::string describe(int64_t negative_errno) {
  return std::generic_category().message(static_cast<int>(-negative_errno));
}

class BlockingQueue final : public IoQueue {
 public:
  void start(IoRequest request) override {
    while (!request.memory.empty()) {
      const auto& [direction, file, offset, memory] = request;
      const ssize_t count = direction == IoRequest::kRead
                                ? pread(file->descriptor(), memory.data, memory.bytes(), offset)
                                : pwrite(file->descriptor(), memory.data, memory.bytes(), offset);
      request.advance(count < 0 ? -errno : count);
    }
  }
  void finish() override {}
};

class Ring final : public IoQueue {
 public:
  explicit Ring(unsigned depth) : slots_(depth) {
    if (const int result = io_uring_queue_init(depth, &ring_, 0); result < 0) {
      throw Error(describe(result));
    }
    for (IoRequest& slot : slots_) free_.push_back(&slot);
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() override { io_uring_queue_exit(&ring_); }

  bool register_buffer(Buffer staging) {
    const iovec range{staging.data, static_cast<size_t>(staging.bytes())};
    return registered_ = io_uring_register_buffers(&ring_, &range, 1) == 0;
  }

  void start(IoRequest request) override {
    while (free_.empty()) reap();
    IoRequest* slot = free_.back();
    free_.pop_back();
    *slot = request;
    submit(slot);
  }

  void finish() override {
    while (free_.size() < slots_.size()) reap();
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void submit(IoRequest* request) {
    constexpr std::array kPlain{IORING_OP_READ, IORING_OP_WRITE};
    constexpr std::array kFixed{IORING_OP_READ_FIXED, IORING_OP_WRITE_FIXED};
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);  // there is one for each slot
    io_uring_prep_rw((registered_ ? kFixed : kPlain).at(request->direction), entry,
                     request->file->descriptor(), request->memory.data,
                     narrow<unsigned>(request->memory.bytes()), request->offset);
    io_uring_sqe_set_data(entry, request);
    io_uring_submit(&ring_);  // if this fails, the entry stays queued and reap() submits it
  }

  void reap() {
    const int status = io_uring_submit_and_wait(&ring_, 1);
    if (status < 0 && status != -EINTR && status != -EAGAIN && status != -EBUSY) {
      throw Error("io_uring failed while swapping: ", describe(status));
    }
    io_uring_cqe* completion = nullptr;
    if (io_uring_peek_cqe(&ring_, &completion) != 0) return;
    auto* request = static_cast<IoRequest*>(io_uring_cqe_get_data(completion));
    const int result = completion->res;
    io_uring_cqe_seen(&ring_, completion);
    try {
      request->advance(result);
    } catch (const Error&) {
      // The kernel still uses the other requests' memory, so this waits for finish().
      if (!failure_) failure_ = std::current_exception();
      request->memory = {};
    }
    if (request->memory.empty()) {
      free_.push_back(request);
    } else {
      submit(request);
    }
  }

  io_uring ring_{};
  bool registered_ = false;
  std::vector<IoRequest> slots_;
  std::vector<IoRequest*> free_;
  std::exception_ptr failure_;
};

}  // namespace

void IoRequest::advance(int64_t result) {
  if (result == -EINTR || result == -EAGAIN) return;
  if (result <= 0) {
    throw Error("cannot ", direction == kRead ? "read" : "write", " the swap file in ",
                file->path(), ": ", result == 0 ? "it ends early" : describe(result),
                ". Check that disk, or change memory.nvme_paths");
  }
  offset += result;
  memory = memory.slice(result, memory.elements - result);
}

std::unique_ptr<IoQueue> make_blocking_queue() { return std::make_unique<BlockingQueue>(); }

std::optional<std::string> io_uring_obstacle() {
  try {
    const Ring ring(/*depth=*/1);
  } catch (const Error& error) {
    return error.what();
  }
  // Probing came with Linux 5.6, as did the plain read and write operations.
  io_uring_probe* probe = io_uring_get_probe();
  if (probe == nullptr) return "the kernel is older than 5.6";
  io_uring_free_probe(probe);
  return std::nullopt;
}

UringQueue make_uring_queue(Buffer staging, int64_t depth) {
  auto ring = std::make_unique<Ring>(narrow<unsigned>(depth));
  const bool registered = !staging.empty() && ring->register_buffer(staging);
  return {std::move(ring), registered};
}

// Some file systems refuse the flag, and some only the first request.
bool enable_direct_io(const File& file) {
  const int flags = fcntl(file.descriptor(), F_GETFL);
  const MemoryHandle page = map_host_memory(kPageBytes);
  if (fcntl(file.descriptor(), F_SETFL, flags | O_DIRECT) == 0 &&
      pwrite(file.descriptor(), page.get(), kPageBytes, 0) == kPageBytes) {
    return true;
  }
  fcntl(file.descriptor(), F_SETFL, flags);
  return false;
}

}  // namespace sluice
