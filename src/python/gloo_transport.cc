#include "src/python/gloo_transport.h"

#include <utility>

#include "src/kernels/tensor.h"

namespace sluice::python {
namespace {

class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> group, std::vector<int> node_ranks)
      : group_(std::move(group)), node_ranks_(std::move(node_ranks)) {}

  int rank() const override { return group_->getRank(); }
  int size() const override { return group_->getSize(); }
  std::vector<int> node_ranks() const override { return node_ranks_; }

  // The group's own timeout stands in for the channel's deadline. A rank that has gone closes its
  // sockets, which fails the others' waits at once.
  void exchange(const Channel& channel, std::span<const Buffer> to,
                std::span<const Buffer> from) override {
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    const auto post = [&](auto operation, Buffer buffer, int peer) {
      if (buffer.empty()) return;
      std::vector bytes{kernels::tensor_over(buffer.view(DType::kByte, buffer.bytes()),
                                             {buffer.bytes()}, at::kCPU)};
      pending.push_back(((*group_).*operation)(bytes, peer, channel.tag));
    };
    for (int distance = 1; distance < size(); ++distance) {
      const int source = (rank() + size() - distance) % size();
      const int target = (rank() + distance) % size();
      post(&c10d::Backend::recv, to[source], source);
      post(&c10d::Backend::send, from[target], target);
    }
    for (const auto& work : pending) work->wait();
  }

  void abort(int /*exit_status*/) override {}  // torchrun ends all ranks when one has failed

 private:
  c10::intrusive_ptr<c10d::Backend> group_;
  std::vector<int> node_ranks_;
};

}  // namespace

std::unique_ptr<Transport> make_gloo_transport(c10::intrusive_ptr<c10d::Backend> group,
                                               std::vector<int> node_ranks) {
  return std::make_unique<GlooTransport>(std::move(group), std::move(node_ranks));
}

}  // namespace sluice::python
