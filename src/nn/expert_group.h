// Expert parallelism. Each rank of a group has an equal run of a layer's experts, and rows travel
// to their expert's rank and back.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "sluice/core/buffer.h"

namespace sluice::nn {

// All members must make the same calls, in the same order, even those that have no rows.
struct ExpertGroup {
  int member = 0;
  int size = 1;
  // As Communicator::exchange().
  std::function<void(std::span<const Buffer> to, std::span<const Buffer> from)> exchange;
};

// One round of rows' travel. However the router has chosen, no rank receives more rows in a round
// than it has room for. With skew there are just more rounds.
class Dispatch {
 public:
  // `ends` are those of this rank's rows for each expert, as in kernels::Permutation. It waits for
  // all members', and the host for the device.
  static std::vector<Dispatch> plan_rounds(const ExpertGroup& group, const at::Tensor& ends,
                                           int64_t most_rows);

  // Of each row that this rank receives: int32 [rows, 1].
  const at::Tensor& experts() const { return experts_; }
  // Sends this round's share of this rank's `rows`, and returns those that it receives.
  at::Tensor send(const at::Tensor& rows) const;
  // The reverse: a result for each that it has received goes to that row's place in `rows`.
  void send_back(const at::Tensor& results, const at::Tensor& rows) const;

 private:
  struct Run {
    int64_t first = 0;
    int64_t count = 0;
  };
  static std::vector<Buffer> cut(const at::Tensor& rows, std::span<const Run> runs);

  const ExpertGroup* group_ = nullptr;
  std::vector<Run> sent_;  // by member, like the next
  std::vector<Run> received_;
  at::Tensor experts_;
};

}  // namespace sluice::nn
