// A Communicator over a Transport, for host memory. communicators.h declares how to make one.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <functional>
#include <utility>
#include <vector>

#include "core/host_stream.h"
#include "dist/communicators.h"
#include "dist/transport.h"
#include "sluice/core/device.h"
#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {
namespace {

// What a rank receives in one round, from all ranks together. This bounds the scratch memory, and
// keeps every message within the `int` that MPI counts in.
constexpr int64_t kRoundBytes = 4 * kMiB;

// One buffer for each rank.
using Slices = std::vector<Buffer>;

// Up to `count` elements from `first` on: fewer, or none, where the buffer ends.
Buffer window(Buffer buffer, int64_t first, int64_t count) {
  first = std::min(first, buffer.elements);
  return buffer.slice(first, std::min(count, buffer.elements - first));
}

Slices windows(Slices slices, int64_t first, int64_t count) {
  for (Buffer& slice : slices) slice = window(slice, first, count);
  return slices;
}

Slices as_bytes(std::span<const Buffer> buffers) {
  Slices slices;
  for (const Buffer& buffer : buffers) slices.push_back({buffer.data, buffer.bytes()});
  return slices;
}

int64_t longest(const Slices& slices) {
  return std::ranges::max(slices, {}, &Buffer::elements).elements;
}

void copy_now(Buffer to, Buffer from) {
  if (!to.empty() && to.data != from.data) std::memcpy(to.data, from.data, to.bytes());
}

template <class T>
void accumulate_as(Buffer total, Buffer part, Reduction reduction) {
  const auto apply = [&](auto operation) {
    T* const first = total.as<T>();
    std::transform(first, first + total.elements, part.as<T>(), first, operation);
  };
  if (reduction == Reduction::kSum) return apply(std::plus{});
  return apply(std::ranges::max);
}

void accumulate(Buffer total, Buffer part, Reduction reduction) {
  switch (total.dtype) {
    case DType::kFp32:
      return accumulate_as<float>(total, part, reduction);
    case DType::kFp64:
      return accumulate_as<double>(total, part, reduction);
    case DType::kInt32:
      return accumulate_as<int32_t>(total, part, reduction);
    case DType::kInt64:
      return accumulate_as<int64_t>(total, part, reduction);
    default:
      return check_reducible(total);
  }
}

class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(Transport& transport, std::vector<int> members, std::unique_ptr<Stream> stream)
      : transport_(transport),
        members_(std::move(members)),
        rank_(narrow<int>(std::ranges::find(members_, transport.rank()) - members_.begin())),
        channel_(transport.open_channel()),
        stream_(std::move(stream)) {}

  // The stream finishes its work as it is destroyed, but after a failure the peers may never come.
  ~HostCommunicator() override {
    if (std::uncaught_exceptions() > 0) {
      channel_.deadline = Transport::Clock::now() + Transport::kGrace;
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return narrow<int>(members_.size()); }
  Stream& stream() override { return *stream_; }

  Event all_gather(Buffer whole, Buffer shard) override {
    check_shard(*this, whole, shard);
    return submit([=, this] { trade(split(whole), repeat(shard)); });
  }

  Event reduce_scatter(Buffer shard, Buffer whole) override {
    check_shard(*this, whole, shard);
    check_reducible(whole);
    return submit([=, this] { reduce(shard, split(whole), Reduction::kSum); });
  }

  Event all_reduce(Buffer values, Reduction reduction) override {
    check_reducible(values);
    return submit([=, this] {
      const Slices slices = split(values);
      reduce(slices[rank()], slices, reduction);
      trade(slices, repeat(slices[rank()]));
    });
  }

  Event broadcast(Buffer values, int root) override {
    check_root(*this, root);
    return submit([=, this] {
      const Slices nothing = repeat(values.slice(0, 0));
      Slices to = nothing;
      to[root] = values;
      trade(to, rank() == root ? repeat(values) : nothing);
    });
  }

  Event exchange(std::span<const Buffer> to, std::span<const Buffer> from) override {
    check_exchange(*this, to, from);
    return submit([this, in = as_bytes(to), out = as_bytes(from)] { trade(in, out); },
                  /*by_all=*/false);
  }

  int64_t joined() const override { return joined_; }

 private:
  Event submit(std::function<void()> work, bool by_all = true) {
    HostStream::from(*stream_).submit([this, by_all, work = std::move(work)] {
      if (by_all) ++joined_;
      work();
    });
    return stream_->record();
  }

  // Equal slices, except that the last ones are short if the ranks do not divide the buffer.
  Slices split(Buffer whole) const {
    const int64_t each = ceil_div(whole.elements, size());
    Slices slices(size());
    for (int peer = 0; peer < size(); ++peer) slices[peer] = window(whole, peer * each, each);
    return slices;
  }

  // With an empty buffer for each of the transport's ranks that is no member.
  Slices by_transports_rank(const Slices& slices) const {
    Slices all(transport_.size());
    for (int peer = 0; peer < size(); ++peer) all[members_[peer]] = slices[peer];
    return all;
  }

  Slices repeat(Buffer buffer) const { return Slices(size(), buffer); }

  // The elements that pass between two ranks in one round.
  int64_t piece(DType dtype) const { return kRoundBytes / size_of(dtype) / size(); }

  // `to[r]` becomes rank r's `from[rank()]`.
  void trade(const Slices& to, const Slices& from) {
    copy_now(to[rank()], from[rank()]);
    const int64_t count = piece(to[rank()].dtype);
    const int64_t end = std::max(longest(to), longest(from));
    for (int64_t first = 0; first < end; first += count) {
      transport_.exchange(channel_, by_transports_rank(windows(to, first, count)),
                          by_transports_rank(windows(from, first, count)));
    }
  }

  // `to`, which may be `from[rank()]`, becomes the reduction of every rank's `from[rank()]`.
  void reduce(Buffer to, const Slices& from, Reduction reduction) {
    const int64_t count = piece(to.dtype);
    const Slices scratch = split({scratch_.get(), count * size(), to.dtype});
    for (int64_t first = 0; first < longest(from); first += count) {
      const Buffer result = window(to, first, count);
      const Slices parts = windows(scratch, 0, result.elements);
      trade(parts, windows(from, first, count));
      copy_now(result, parts[0]);
      for (int peer = 1; peer < size(); ++peer) accumulate(result, parts[peer], reduction);
    }
  }

  Transport& transport_;
  std::vector<int> members_;
  int rank_;
  Transport::Channel channel_;
  std::atomic<int64_t> joined_ = 0;
  MemoryHandle scratch_ = map_host_memory(kRoundBytes);
  std::unique_ptr<Stream> stream_;  // last, because its work uses the other members
};

}  // namespace

std::unique_ptr<Communicator> make_host_communicator(Transport& transport, std::vector<int> members,
                                                     std::unique_ptr<Stream> stream) {
  return std::make_unique<HostCommunicator>(transport, std::move(members), std::move(stream));
}

}  // namespace sluice
