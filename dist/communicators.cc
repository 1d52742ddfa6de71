#include "dist/communicators.h"

#include <functional>
#include <utility>

#include "sluice/core/error.h"

namespace sluice {
namespace {

bool overlap(Buffer a, Buffer b) {
  const auto starts_before_end = [](Buffer one, Buffer other) {
    return std::less{}(one.as<std::byte>(), other.as<std::byte>() + other.bytes());
  };
  return starts_before_end(a, b) && starts_before_end(b, a);
}

void check_same_dtype(Buffer a, Buffer b) {
  check(a.dtype == b.dtype, "a collective mixes ", name_of(a.dtype), " and ", name_of(b.dtype));
}

}  // namespace

void check_shard(const Communicator& group, Buffer whole, Buffer shard) {
  check_same_dtype(whole, shard);
  check(whole.elements == shard.elements * group.size(), group.size(), " shards of ",
        shard.elements, " elements do not make ", whole.elements);
  const Buffer own = whole.slice(group.rank() * shard.elements, shard.elements);
  check(shard.data == own.data || !overlap(whole, shard), "the shard of rank ", group.rank(),
        " overlaps the whole, and is not its slice of it");
}

void check_reducible(Buffer values) {
  const DType dtype = values.dtype;
  check(dtype == DType::kFp32 || dtype == DType::kFp64 || dtype == DType::kInt32 ||
            dtype == DType::kInt64,
        "cannot reduce ", name_of(dtype));
}

void check_root(const Communicator& group, int root) {
  check(root >= 0 && root < group.size(), "broadcasting from rank ", root, " of ", group.size());
}

void check_exchange(const Communicator& group, std::span<const Buffer> to,
                    std::span<const Buffer> from) {
  check(std::ssize(to) == group.size() && std::ssize(from) == group.size() &&
            to[group.rank()].bytes() == from[group.rank()].bytes(),
        "an exchange needs two buffers for each rank, and equal ones for this one");
}

Event Communicator::all_to_all(Buffer to, Buffer from, int team) {
  check_same_dtype(to, from);
  check(team > 0 && size() % team == 0, size(), " ranks make no subgroups of ", team);
  check(to.elements == from.elements && to.elements % team == 0, team, " ranks cannot exchange ",
        from.elements, " elements for ", to.elements);
  check(!overlap(to, from), "the buffers of an all-to-all overlap");
  const auto split = [&](Buffer whole) {
    const int64_t each = whole.elements / team;
    std::vector<Buffer> slices(size());
    for (int member = 0; member < team; ++member)
      slices[(rank() / team * team) + member] = whole.slice(member * each, each);
    return slices;
  };
  return exchange(split(to), split(from));
}

namespace {

class SoloCommunicator final : public Communicator {
 public:
  explicit SoloCommunicator(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}

  int rank() const override { return 0; }
  int size() const override { return 1; }
  Stream& stream() override { return *stream_; }

  Event all_gather(Buffer whole, Buffer shard) override {
    check_shard(*this, whole, shard);
    return copy(whole, shard);
  }

  Event reduce_scatter(Buffer shard, Buffer whole) override {
    check_shard(*this, whole, shard);
    check_reducible(whole);
    return copy(shard, whole);
  }

  Event all_reduce(Buffer values, Reduction /*reduction*/) override {
    check_reducible(values);
    return stream_->record();
  }

  Event broadcast(Buffer /*values*/, int root) override {
    check_root(*this, root);
    return stream_->record();
  }

  Event exchange(std::span<const Buffer> to, std::span<const Buffer> from) override {
    check_exchange(*this, to, from);
    return copy(to[0], from[0]);
  }

 private:
  Event copy(Buffer to, Buffer from) {
    stream_->copy(to, from);
    return stream_->record();
  }

  std::unique_ptr<Stream> stream_;
};

}  // namespace

std::unique_ptr<Communicator> make_solo_communicator(std::unique_ptr<Stream> stream) {
  return std::make_unique<SoloCommunicator>(std::move(stream));
}

}  // namespace sluice
