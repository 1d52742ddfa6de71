#include "dist/solo_communicator.h"

#include <utility>

#include "dist/arguments.h"

namespace sluice {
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

  Event all_to_all(Buffer to, Buffer from, int subgroup_size) override {
    check_all_to_all(*this, to, from, subgroup_size);
    return copy(to, from);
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
