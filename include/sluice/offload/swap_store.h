#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "sluice/core/file.h"
#include "sluice/offload/extent.h"
#include "sluice/offload/io_queue.h"

namespace sluice {

enum class IoMethod : uint8_t { kIoUring, kThreads };
constexpr auto enum_names(IoMethod /*tag*/) { return std::array{"io_uring", "threads"}; }

// What a SwapStore tries first. Where the system refuses one, it says so once and does without.
struct IoFeatures {
  bool io_uring = true;
  bool registered_buffers = true;
  bool direct = true;
  int64_t request_bytes = kMiB;  // the most that one request moves, in whole pages
  int64_t queue_depth = 32;      // the most requests that a port has in flight
};

// The `nvme` tier: one zeroed range of bytes, striped over a file in each of some folders.
//
// The files have no name, so no other process can open them or collide with them, and the kernel
// frees them however this one ends. Their space is reserved at the start. Thread safe.
class SwapStore {
 public:
  static constexpr int64_t kStripeBytes = kMiB;

  SwapStore(const std::vector<std::string>& folders, int64_t bytes, IoFeatures features = {});

  Extent extent() const { return Extent::on_disk(0, DType::kByte, bytes_); }
  int64_t folders() const { return std::ssize(files_); }
  IoMethod method() const { return method_; }
  bool is_direct() const { return features_.direct; }  // in every folder

  // One thread's way to the store, between it and a page-aligned `staging` buffer.
  class Port {
   public:
    // Both start a transfer of `disk`, which must begin on a page, from the start of `memory`. They
    // move whole pages, so the rest of `disk`'s last page must be its own.
    void read(const Extent& disk, Buffer memory) { start(IoRequest::kRead, disk, memory); }
    void write(const Extent& disk, Buffer memory) { start(IoRequest::kWrite, disk, memory); }
    // Waits for all of them, even if one fails.
    void finish() { queue_->finish(); }

   private:
    friend class SwapStore;
    Port(const SwapStore& store, std::unique_ptr<IoQueue> queue)
        : store_(&store), queue_(std::move(queue)) {}
    void start(IoRequest::Direction direction, const Extent& disk, Buffer memory);

    const SwapStore* store_;
    std::unique_ptr<IoQueue> queue_;
  };
  Port open_port(Buffer staging);

 private:
  std::vector<File> files_;
  int64_t bytes_;
  IoFeatures features_;
  IoMethod method_ = IoMethod::kThreads;
  std::once_flag said_no_ring_;
  std::once_flag said_unregistered_;
};

// How many bytes a SwapStore can have in `folders`, which need not exist yet.
int64_t swap_capacity(const std::vector<std::string>& folders);
// How much of it would take host memory, as on tmpfs: from 0 to 1.
double swap_share_in_memory(const std::vector<std::string>& folders);

}  // namespace sluice
