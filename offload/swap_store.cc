#include "sluice/offload/swap_store.h"

#include <fcntl.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <map>

#include "core/host.h"
#include "sluice/core/device.h"
#include "sluice/core/log.h"

namespace sluice {
namespace {

// The magic number of statfs(2), or 0.
uint32_t type_of_file_system(const std::filesystem::path& path) {
  struct statfs status{};
  return statfs(nearest_existing(path).c_str(), &status) == 0 ? static_cast<uint32_t>(status.f_type)
                                                              : 0;
}

const char* name_if_in_memory(uint32_t type) {
  if (type == 0x01021994) return "tmpfs";
  return type == 0x858458F6 ? "ramfs" : nullptr;
}

void warn_of_file_system(const File& file) {
  // With Lustre's, GPFS's and BeeGFS's own numbers.
  const std::map<uint32_t, const char*> remote{
      {0x6969, "NFS"},        {0xFF534D42, "SMB"},  {0xFE534D42, "SMB"},   {0x00C36400, "Ceph"},
      {0x0BD00BD0, "Lustre"}, {0x47504653, "GPFS"}, {0x19830326, "BeeGFS"}};
  const uint32_t type = type_of_file_system(file.path());
  if (const char* name = name_if_in_memory(type)) {
    log::warning(file.path(), " is on ", name, " on ", host_name(), ", so what is swapped there ",
                 "still takes host memory. Point memory.nvme_paths at a local disk");
  } else if (remote.contains(type)) {
    log::warning(file.path(), " is on a network file system (", remote.at(type), ") on ",
                 host_name(),
                 ", which is slow to swap to. Point memory.nvme_paths at a local disk");
  }
}

void reserve(const File& file, int64_t bytes) {
  do {
    errno = posix_fallocate(file.descriptor(), 0, bytes);
  } while (errno == EINTR);
  if (errno != 0) {
    throw InputError("cannot reserve ", format_bytes(bytes), " of swap space in ", file.path(),
                     ": ", errno_text(), ". Free some space, or add to memory.nvme_paths");
  }
}

}  // namespace

SwapStore::SwapStore(const std::vector<std::string>& folders, int64_t bytes, IoFeatures features)
    : bytes_(bytes), features_(features) {
  check(!folders.empty() && bytes > 0, "an empty swap store");
  const int64_t stripes = ceil_div(ceil_div(bytes, kStripeBytes), std::ssize(folders));
  for (const std::string& folder : folders) {
    const File& file = files_.emplace_back(File::unnamed_in(folder));
    warn_of_file_system(file);
    reserve(file, std::min(stripes * kStripeBytes, footprint(bytes)));
    if (features.direct && !enable_direct_io(file)) {
      log::warning(file.path(), " has no direct I/O, so swapping goes through the page cache");
      features_.direct = false;
    }
  }
  if (!features.io_uring) return;
  if (const std::optional<std::string> obstacle = io_uring_obstacle()) {
    log::warning("io_uring cannot be used (", *obstacle, "), so swapping uses threads. Docker's ",
                 "default seccomp profile blocks it, and so does kernel.io_uring_disabled");
  } else {
    method_ = IoMethod::kIoUring;
  }
}

SwapStore::Port SwapStore::open_port(Buffer staging) {
  if (method_ == IoMethod::kThreads) return {*this, make_blocking_queue()};
  UringQueue ring;
  try {
    ring =
        make_uring_queue(features_.registered_buffers ? staging : Buffer{}, features_.queue_depth);
  } catch (const Error& error) {
    // Some kernels count rings as locked memory, which earlier ports' buffers may have used up.
    std::call_once(said_no_ring_, [&] {
      log::warning("io_uring gives no more queues (", error.what(), "), so some swapping uses ",
                   "threads. Raise `ulimit -l` and `ulimit -n`");
    });
    return {*this, make_blocking_queue()};
  }
  if (features_.registered_buffers && !ring.registered) {
    std::call_once(said_unregistered_, [] {
      log::warning("swap buffers cannot be registered with io_uring, which costs a little CPU ",
                   "time. Raise `ulimit -l` to allow it");
    });
  }
  return {*this, std::move(ring.queue)};
}

void SwapStore::Port::start(IoRequest::Direction direction, const Extent& disk, Buffer memory) {
  check(disk.disk_offset() % kPageBytes == 0, "a swap transfer does not start on a page");
  const int64_t files = std::ssize(store_->files_);
  const int64_t total = footprint(disk.bytes());
  for (int64_t done = 0; done < total;) {
    const int64_t at = disk.disk_offset() + done;
    const int64_t stripe = at / kStripeBytes;
    const int64_t in_this_file = files == 1 ? total : kStripeBytes - (at % kStripeBytes);
    const int64_t bytes = std::min({total - done, in_this_file, store_->features_.request_bytes});
    queue_->start({direction, &store_->files_[stripe % files],
                   (stripe / files * kStripeBytes) + (at % kStripeBytes),
                   memory.view(DType::kByte, bytes, done)});
    done += bytes;
  }
}

double swap_share_in_memory(const std::vector<std::string>& folders) {
  const auto count = std::ranges::count_if(folders, [](const std::string& folder) {
    return name_if_in_memory(type_of_file_system(folder)) != nullptr;
  });
  return count == 0 ? 0 : static_cast<double>(count) / static_cast<double>(folders.size());
}

int64_t swap_capacity(const std::vector<std::string>& folders) {
  // Stripes are equal, so the fullest file system decides. Folders on the same one share it.
  struct Disk {
    int64_t free = 0;
    int64_t folders = 0;
  };
  std::map<uint64_t, Disk> disks;
  for (const std::string& folder : folders) {
    Disk& disk = disks[file_system_of(folder)];
    disk = {free_disk_bytes(folder), disk.folders + 1};
  }
  int64_t least = disks.empty() ? 0 : std::numeric_limits<int64_t>::max();
  for (const auto& [id, disk] : disks) least = std::min(least, disk.free / disk.folders);
  return least * std::ssize(folders);
}

}  // namespace sluice
