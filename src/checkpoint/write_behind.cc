#include "src/checkpoint/write_behind.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>
#include <tuple>

#include "sluice/core/error.h"
#include "sluice/offload/extent.h"
#include "sluice/offload/io_queue.h"

namespace sluice::checkpoint {
namespace {

// The kernel cuts a write into requests that it sends together, so a large one keeps a disk busy.
constexpr int64_t kMostBlockBytes = 32 * kMiB;
constexpr int64_t kFewestBlocks = 4;
// Without direct I/O. Dirty pages would otherwise pile up, and the last wait be long.
constexpr int64_t kBytesBetweenSyncs = 256 * kMiB;

}  // namespace

WriteBehindFile::WriteBehindFile(const std::filesystem::path& path, int64_t bytes,
                                 int64_t staging_bytes)
    : file_(path, File::Mode::kReplace), bytes_(bytes) {
  staging_bytes = std::max(staging_bytes, kLeastStagingBytes);
  block_bytes_ = std::min(
      {staging_bytes / kFewestBlocks / kPageBytes * kPageBytes, kMostBlockBytes, footprint(bytes)});
  filled_.resize(std::min(staging_bytes / block_bytes_, ceil_div(bytes, block_bytes_)));
  ring_ = map_host_memory(std::ssize(filled_) * block_bytes_);
}

int64_t WriteBehindFile::size_of_block(int64_t block) const {
  return std::min(block_bytes_, bytes_ - (block * block_bytes_));
}

Buffer WriteBehindFile::memory_of(int64_t block) const {
  const int64_t blocks = std::ssize(filled_);
  return Buffer{ring_.get(), blocks * block_bytes_}.slice(block % blocks * block_bytes_,
                                                          block_bytes_);
}

void WriteBehindFile::put(int64_t offset, Buffer bytes) {
  for (int64_t done = 0; done < bytes.bytes();) {
    const int64_t block = (offset + done) / block_bytes_;
    const int64_t start = (offset + done) % block_bytes_;
    const int64_t count = std::min(bytes.bytes() - done, block_bytes_ - start);
    std::unique_lock lock(mutex_);
    has_room_.wait(lock, [&] { return failure_ || block < written_ + std::ssize(filled_); });
    if (failure_) return;
    lock.unlock();
    std::memcpy(memory_of(block).slice(start, count).data, bytes.as<char>() + done, count);
    done += count;
    lock.lock();
    filled(block) += count;
    if (filled(block) == size_of_block(block)) has_block_.notify_one();
  }
}

void WriteBehindFile::fail(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  has_room_.notify_all();
  has_block_.notify_one();
}

uint64_t WriteBehindFile::write(const Wrote& wrote) {
  try {
    return write_blocks(wrote);
  } catch (...) {
    fail(std::current_exception());
    std::ignore = ftruncate(file_.descriptor(), 0);  // a full disk needs the room back at once
    throw;
  }
}

uint64_t WriteBehindFile::write_blocks(const Wrote& wrote) {
  // A write within reserved space needs no turn with the journal. Not all file systems can reserve.
  if (fallocate(file_.descriptor(), 0, 0, footprint(bytes_)) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    throw Error("cannot write ", file_.path(), ": ", errno_text());
  }
  const bool is_direct = enable_direct_io(file_);
  Checksum checksum;
  for (int64_t block = 0; block * block_bytes_ < bytes_; ++block) {
    const Buffer content = memory_of(block).slice(0, size_of_block(block));
    std::unique_lock lock(mutex_);
    has_block_.wait(lock, [&] { return failure_ || filled(block) == content.bytes(); });
    if (failure_) std::rethrow_exception(failure_);
    lock.unlock();

    std::future<void> summed = std::async(std::launch::async, [&] { checksum.add(content); });
    file_.write(block * block_bytes_, memory_of(block).slice(0, footprint(content.bytes())));
    summed.get();
    if (!is_direct && (block + 1) % (kBytesBetweenSyncs / block_bytes_) == 0) file_.sync();
    if (wrote) wrote(content.bytes());

    lock.lock();
    filled(block) = 0;
    ++written_;
    has_room_.notify_all();
  }
  if (ftruncate(file_.descriptor(), bytes_) != 0) {  // the last page was written whole
    throw Error("cannot write ", file_.path(), ": ", errno_text());
  }
  file_.sync();
  return checksum.value();
}

}  // namespace sluice::checkpoint
