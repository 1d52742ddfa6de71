#pragma once

#include <span>

#include "sluice/core/device.h"
#include "sluice/dist/communicator.h"

namespace sluice {

// Sums a few numbers over the ranks, wherever they arose.
//
// A communicator reaches only its device's memory, while offloaded gradients raise their flags on
// the CPU. So those are moved to the device, reduced there in one asynchronous collective with the
// device's own, waited for, and only then copied back. When the device is the CPU, its memory is
// ordinary and the route is the same.
class RecordReducer {
 public:
  // Takes all the memory that it ever needs. `group` works on `device`; both must outlive this.
  RecordReducer(Device& device, Communicator& group);

  // `record` becomes its sum over the ranks. This rank's last entries are taken from `device_tail`
  // instead: finished fp64 values in the device's memory. Collective and blocking.
  void sum(std::span<double> record, Buffer device_tail = {});

 private:
  void sum_piece(std::span<double> piece, Buffer device_tail);

  Communicator& group_;
  MemoryHandle on_device_;
  MemoryHandle on_host_;
  MemoryHandle pinned_;  // a copy of pageable memory would hold up other threads' work on a GPU
};

}  // namespace sluice
