#include "src/engine/activations.h"

#include <algorithm>

#include <ATen/ops/empty.h>

#include "src/kernels/tensor.h"

namespace sluice {

Activations::Activations(Network& model, const Plan& plan, const Storage& storage,
                         std::span<const MicroBatch> batches, Objective& objective, Pass pass,
                         WeightScales* scales)
    : model_(model),
      plan_(plan),
      storage_(storage),
      batches_(batches),
      objective_(objective),
      pass_(pass),
      scales_(scales),
      flowing_(batches.size()),
      held_(model.layout.blocks.size(), std::vector<Held>(batches.size())),
      weights_(model.layout.units.size()),
      gradients_(model.layout.units.size()) {}

void Activations::run(const Operation& operation) {
  if (operation.micro_batch >= std::ssize(batches_)) return;
  std::vector<Absent>& absent = held(operation).swapped_out;
  if (operation.action == Action::kDrop) {
    for (const StashPolicy policy : {StashPolicy::kHost, StashPolicy::kNvme}) {
      for (at::Tensor* tensor : tensors_with(policy, operation)) {
        absent.push_back({tensor, tensor->sizes().vec(), tensor->options()});
        tensor->reset();
      }
    }
  } else if (operation.action == Action::kReserve) {
    for (const auto& [tensor, shape, options] : absent) *tensor = at::empty(shape, options);
    absent.clear();
  } else {
    run_block(operation);
  }
}

void Activations::run_block(const Operation& operation) {
  for (const Place& place : operation.reads) weights_[place.unit] = storage_[place].memory();
  for (const Place& place : operation.writes) {
    if (place.space != Space::kSaved) gradients_[place.unit] = storage_[place].memory();
  }
  const MicroBatch& batch = batches_[operation.micro_batch];
  const bool adapters = pass_ != Pass::kReference;
  const BlockCall call{model_.layout, batch, weights_, gradients_, adapters, scales_};
  const bool training = pass_ == Pass::kTraining;
  at::Tensor& flowing = flowing_[operation.micro_batch];
  Stash& stash = held(operation).saved;

  if (operation.action == Action::kForward) {
    const std::vector<StashPolicy>& policies = plan_.saved[operation.block];
    stash.resize(policies.size());
    flowing = model_.body[operation.block]->forward(call, flowing, stash);
    for (size_t entry = 0; entry < stash.size(); ++entry) {
      if (!training || policies[entry] == StashPolicy::kRecompute) stash[entry].clear();
    }
  } else if (operation.action == Action::kRecompute) {
    model_.body[operation.block]->recompute(call, stash);
  } else if (operation.action == Action::kBackward) {
    flowing = model_.body[operation.block]->backward(call, flowing, stash);
    stash.clear();
  } else if (training) {
    flowing = objective_.differentiate(call, flowing);
  } else {
    objective_.evaluate(call, std::exchange(flowing, {}));
  }
}

std::vector<Activations::Swap> Activations::swaps(const Operation& operation) {
  if (operation.micro_batch >= std::ssize(batches_)) return {};
  const Place& place =
      (operation.action == Action::kSwapOut ? operation.writes : operation.reads)[0];
  const Extent slot = storage_[place];
  std::vector<Swap> all;
  int64_t used = 0;
  const auto policy = place.space == Space::kHostSwap ? StashPolicy::kHost : StashPolicy::kNvme;
  for (const at::Tensor* tensor : tensors_with(policy, operation)) {
    const Buffer buffer = buffer_of(*tensor);
    all.push_back({{Tier::kDevice, buffer}, slot.view(buffer.dtype, buffer.elements, used)});
    used += footprint(buffer.bytes());
  }
  return all;
}

// An entry's tensors beyond those that its layout counts are a few bytes each, and stay.
std::vector<at::Tensor*> Activations::tensors_with(StashPolicy policy, const Operation& operation) {
  std::vector<at::Tensor*> tensors;
  Stash& stash = held(operation).saved;
  for (size_t entry = 0; entry < stash.size(); ++entry) {
    if (plan_.saved[operation.block][entry] != policy) continue;
    const size_t counted = model_.layout.blocks[operation.block].saved[entry].tensors;
    for (size_t i = 0; i < std::min(counted, stash[entry].size()); ++i) {
      if (stash[entry][i].defined()) tensors.push_back(&stash[entry][i]);
    }
  }
  return tensors;
}

}  // namespace sluice
