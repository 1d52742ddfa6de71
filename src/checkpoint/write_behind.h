#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <mutex>
#include <vector>

#include "sluice/core/device.h"
#include "sluice/core/file.h"
#include "src/checkpoint/checksum.h"

namespace sluice::checkpoint {

// A new file that some threads fill while another writes it, from start to end and with direct I/O.
// Its bytes wait in a ring of blocks in between. If that holds them all, no one waits for the disk.
class WriteBehindFile {
 public:
  static constexpr int64_t kLeastStagingBytes = 4 * kMiB;
  using Wrote = std::function<void(int64_t bytes)>;  // may be null

  WriteBehindFile(const std::filesystem::path& path, int64_t bytes, int64_t staging_bytes);

  // Each byte is put once. This waits while the ring ends before them, so the earliest bytes that
  // are missing must never be left to a thread that is putting later ones.
  void put(int64_t offset, Buffer bytes);
  // Makes write() throw the first `failure`, and put() do nothing.
  void fail(const std::exception_ptr& failure);

  // Returns the file's checksum, once all of it is on the disk. `wrote` hears of each block's
  // bytes.
  uint64_t write(const Wrote& wrote);

 private:
  int64_t size_of_block(int64_t block) const;
  Buffer memory_of(int64_t block) const;
  int64_t& filled(int64_t block) { return filled_[block % std::ssize(filled_)]; }
  uint64_t write_blocks(const Wrote& wrote);

  File file_;
  int64_t bytes_;
  int64_t block_bytes_;

  std::mutex mutex_;
  std::condition_variable has_room_;
  std::condition_variable has_block_;
  std::vector<int64_t> filled_;  // the bytes in each block of the ring
  int64_t written_ = 0;          // blocks
  std::exception_ptr failure_;
  MemoryHandle ring_;
};

}  // namespace sluice::checkpoint
