// The two ways to move bytes between memory and a swap file.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "sluice/core/file.h"

namespace sluice {

struct IoRequest {
  enum Direction : uint8_t { kRead, kWrite };

  Direction direction = kRead;
  const File* file = nullptr;
  int64_t offset = 0;
  Buffer memory;  // bytes

  // Takes the system's answer, a count of bytes or a negative errno, and leaves what remains to be
  // done. Throws an Error with the folder and the cause if the transfer cannot go on.
  void advance(int64_t result);
};

// Belongs to one thread at a time. Short reads and writes are completed.
class IoQueue {
 public:
  virtual ~IoQueue() = default;

  virtual void start(IoRequest request) = 0;
  // Returns, or throws the first failure, when no request is in flight any more.
  virtual void finish() = 0;
};

// pread and pwrite, inside start(). Depth comes from the number of threads.
std::unique_ptr<IoQueue> make_blocking_queue();

// Makes a new file's transfers pass by the page cache, if its file system allows that. They must
// then be whole, aligned pages. It may write zeros to the first page.
bool enable_direct_io(const File& file);

// Why io_uring cannot be used here, if it cannot.
std::optional<std::string> io_uring_obstacle();

struct UringQueue {
  std::unique_ptr<IoQueue> queue;
  bool registered = false;
};
// It has up to `depth` requests in flight. If `staging` is not empty, all requests must lie in it,
// and the queue tries to register it.
UringQueue make_uring_queue(Buffer staging, int64_t depth);

}  // namespace sluice
