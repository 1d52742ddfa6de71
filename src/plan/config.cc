#include "sluice/plan/config.h"

#include "core/fields.h"
#include "sluice/core/error.h"
#include "sluice/offload/extent.h"

namespace sluice {

void MemoryConfig::declare(Fields& fields) {
  const auto size = codec::or_auto(codec::bytes());
  const auto tier = codec::or_auto(codec::choice<Tier>());
  fields.add("memory.device_budget", device_budget, size,
             "The most memory to use on one GPU; auto is what is free");
  fields.add("memory.host_budget", host_budget, size,
             "The most host memory for the ranks of one node together; auto is what is free");
  fields.add("memory.nvme_paths", nvme_paths, codec::paths(),
             "Folders on local disks to swap to, striped if there are several");
  fields.add("memory.nvme_block_size", nvme_block_size, codec::bytes(),
             "The most that one disk request moves; with several folders, never over 1MiB");
  fields.add("memory.nvme_queue_depth", nvme_queue_depth, codec::integer(1, 4096),
             "The most disk requests that one thread has in flight, under io_uring");
  fields.add("memory.weights", weights, tier, "Where the weights' shards are kept");
  fields.add("memory.gradients", gradients, tier, "Where the gradients' shards are kept");
  fields.add("memory.optimizer", optimizer, tier, "Where the optimizer's state is kept");
  fields.add("memory.activations", activations, codec::or_auto(codec::choice<StashPolicy>()),
             "What becomes of activations between forward and backward");
}

void MemoryConfig::validate() const {
  const bool wants_disk = weights == Tier::kNvme || gradients == Tier::kNvme ||
                          optimizer == Tier::kNvme || activations == StashPolicy::kNvme;
  if (wants_disk && nvme_paths.empty()) {
    throw InputError("a memory setting is nvme, but memory.nvme_paths is empty. Set it to a ",
                     "folder on a local disk");
  }
  if (nvme_block_size == 0 || nvme_block_size % kPageBytes != 0) {
    throw InputError("memory.nvme_block_size is ", nvme_block_size, " bytes; expected a multiple ",
                     "of ", kPageBytes, ", which direct I/O needs");
  }
}

}  // namespace sluice
