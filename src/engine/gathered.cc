#include "src/engine/gathered.h"

#include <utility>

#include <ATen/ops/empty.h>

#include "src/kernels/tensor.h"

namespace sluice {

GatheredWeights::GatheredWeights(Network& model, const Plan& plan, const Storage& storage,
                                 Executor& executor, at::Device device)
    : model_(model) {
  executor.synchronize();
  executor.compute().synchronize();  // whatever last had these tensors' memory
  const auto options = at::TensorOptions(scalar_type(model.layout.precision)).device(device);
  std::vector<std::pair<Buffer, Extent>> due;
  for (int unit = 0; unit < std::ssize(model.layout.units); ++unit) {
    const Extent shard = storage[shard_place(model.layout, plan, Space::kWeights, unit)];
    if (plan.computes_in_place(unit)) {
      weights_.push_back(shard.memory());
      continue;
    }
    owned_.push_back(at::empty({plan.ranks * shard.elements()}, options));
    weights_.push_back(buffer_of(owned_.back()));
    due.emplace_back(weights_.back(), shard);
  }
  // One at a time, so that none is under way if this throws and the tensors go.
  for (const auto& [whole, shard] : due) executor.gather(whole, shard).wait();
}

void GatheredWeights::evaluate(const MicroBatch& batch, Objective& objective) const {
  const BlockCall call{model_.layout, batch, weights_};
  at::Tensor hidden;
  for (size_t block = 0; block < model_.body.size(); ++block) {
    Stash stash(model_.layout.blocks[block].saved.size());
    hidden = model_.body[block]->forward(call, hidden, stash);
  }
  objective.evaluate(call, hidden);
}

}  // namespace sluice
