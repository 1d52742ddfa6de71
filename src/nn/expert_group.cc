#include "src/nn/expert_group.h"

#include <algorithm>

#include "src/kernels/tensor.h"

namespace sluice::nn {

namespace {

// [members, experts + 1], flat: where each member's rows for each expert start, and the last end.
std::vector<int32_t> gather_starts(const ExpertGroup& group, const at::Tensor& ends) {
  const at::Tensor gathered = ends.new_zeros({group.size, ends.size(0) + 1});
  std::vector<Buffer> to(group.size);
  for (int member = 0; member < group.size; ++member)
    to[member] = kernels::buffer_of(gathered[member].slice(0, 1));
  group.exchange(to, std::vector(group.size, kernels::buffer_of(ends)));
  return kernels::download<int32_t>(gathered);
}

}  // namespace

// A rank's incoming rows queue by expert, and then by sender, and each round takes the next
// stretch of that queue. So a round has few experts with many rows each, and what one member sends
// to another is one run of its rows.
std::vector<Dispatch> Dispatch::plan_rounds(const ExpertGroup& group, const at::Tensor& ends,
                                            int64_t most_rows) {
  const int64_t experts = ends.size(0);
  const std::vector<int32_t> starts = gather_starts(group, ends);

  struct Round {
    std::vector<Run> sent;
    std::vector<std::vector<int32_t>> experts;  // of the rows from each member
  };
  std::vector<Round> rounds;
  std::vector<int64_t> queued(group.size);
  for (int32_t expert = 0; expert < experts; ++expert) {
    const int64_t owner = expert / (experts / group.size);
    for (int sender = 0; sender < group.size; ++sender) {
      const size_t at = (sender * (experts + 1)) + expert;
      for (int64_t row = starts[at], end = starts[at + 1]; row < end;) {
        const int64_t number = queued[owner] / most_rows;
        const int64_t count = std::min(end - row, ((number + 1) * most_rows) - queued[owner]);
        if (number == std::ssize(rounds))
          rounds.push_back(
              {std::vector<Run>(group.size), std::vector<std::vector<int32_t>>(group.size)});
        auto& [sent, arriving] = rounds[number];
        if (sender == group.member)
          sent[owner] = {row - sent[owner].count, sent[owner].count + count};
        if (owner == group.member) arriving[sender].insert(arriving[sender].end(), count, expert);
        row += count;
        queued[owner] += count;
      }
    }
  }

  std::vector<Dispatch> all(rounds.size());
  for (size_t i = 0; i < rounds.size(); ++i) {
    std::vector<int32_t> of_rows;
    for (const std::vector<int32_t>& part : rounds[i].experts) {
      all[i].received_.push_back({std::ssize(of_rows), std::ssize(part)});
      of_rows.insert(of_rows.end(), part.begin(), part.end());
    }
    all[i].group_ = &group;
    all[i].sent_ = rounds[i].sent;
    all[i].experts_ = kernels::upload(of_rows, ends.device()).unsqueeze(1);
  }
  return all;
}

std::vector<Buffer> Dispatch::cut(const at::Tensor& rows, std::span<const Run> runs) {
  std::vector<Buffer> parts;
  for (const auto& [first, count] : runs)
    parts.push_back(kernels::buffer_of(rows.narrow(0, first, count)));
  return parts;
}

at::Tensor Dispatch::send(const at::Tensor& rows) const {
  at::Tensor received = rows.new_empty({experts_.size(0), rows.size(1)});
  group_->exchange(cut(received, received_), cut(rows, sent_));
  return received;
}

void Dispatch::send_back(const at::Tensor& results, const at::Tensor& rows) const {
  group_->exchange(cut(rows, sent_), cut(results, received_));
}

}  // namespace sluice::nn
