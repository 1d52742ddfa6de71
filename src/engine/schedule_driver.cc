#include "src/engine/schedule_driver.h"

#include <algorithm>
#include <memory>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

namespace sluice::engine {
namespace {

// The tensors of one sweep, and the operations on the compute queue that make and use them.
class Sweep final : public Compute {
 public:
  // `training` is the same pass, or null if it goes only forward.
  Sweep(const ParameterStore& store, Pass& pass, TrainingPass* training, int64_t first,
        std::span<const int64_t> sizes)
      : store_(store),
        pass_(pass),
        training_(training),
        activations_(training != nullptr ? &store.plan().activations_for(sizes) : nullptr),
        first_(first),
        flowing_(sizes.size()),
        held_(store.layout().blocks.size(), std::vector<Held>(flowing_.size())),
        weights_(store.layout().units.size()),
        gradients_(weights_.size()) {}

  void run(const plan::Operation& operation) override {
    std::vector<Absent>& absent = held(operation).swapped_out;
    if (operation.action == plan::Action::kDrop) {
      for (const StashPolicy policy : {StashPolicy::kHost, StashPolicy::kNvme}) {
        for (at::Tensor* tensor : tensors_with(policy, operation)) {
          absent.push_back({tensor, tensor->sizes().vec(), tensor->options()});
          tensor->reset();
        }
      }
    } else if (operation.action == plan::Action::kReserve) {
      for (const auto& [tensor, shape, options] : absent) *tensor = at::empty(shape, options);
      absent.clear();
    } else {
      run_block(operation);
    }
  }

  std::vector<Swap> swaps(const plan::Operation& operation) override {
    const plan::Place& place =
        (operation.action == plan::Action::kSwapOut ? operation.writes : operation.reads)[0];
    const Extent slot = store_.storage()[place];
    std::vector<Swap> all;
    int64_t used = 0;
    const auto policy =
        place.space == plan::Space::kHostSwap ? StashPolicy::kHost : StashPolicy::kNvme;
    for (const at::Tensor* tensor : tensors_with(policy, operation)) {
      const Buffer buffer = kernels::buffer_of(*tensor);
      all.push_back({{Tier::kDevice, buffer}, slot.view(buffer.dtype, buffer.elements, used)});
      used += footprint(buffer.bytes());
    }
    return all;
  }

 private:
  struct Absent {
    at::Tensor* tensor;
    std::vector<int64_t> shape;
    at::TensorOptions options;
  };
  struct Held {
    SavedActivations saved;
    std::vector<Absent> swapped_out;
  };

  Held& held(const plan::Operation& operation) {
    return held_[operation.block][operation.micro_batch];
  }

  void run_block(const plan::Operation& operation) {
    const Storage& storage = store_.storage();
    for (const plan::Place& place : operation.reads) weights_[place.unit] = storage[place].memory();
    for (const plan::Place& place : operation.writes) {
      if (place.space != plan::Space::kSaved) gradients_[place.unit] = storage[place].memory();
    }
    const BlockCall call{{store_.layout(), store_.device(), weights_, gradients_},
                         operation.block,
                         first_ + operation.micro_batch};
    at::Tensor& flowing = flowing_[operation.micro_batch];
    SavedActivations& saved = held(operation).saved;

    if (operation.action == plan::Action::kForward) {
      saved.resize(store_.layout().blocks[operation.block].saved.size());
      flowing = pass_.forward(call, flowing, saved);
      for (size_t entry = 0; entry < saved.size(); ++entry) {
        if (training_ == nullptr ||
            activations_->saved[operation.block][entry] == StashPolicy::kRecompute)
          saved[entry].clear();
      }
    } else if (operation.action == plan::Action::kRecompute) {
      training_->recompute(call, saved);
    } else if (operation.action == plan::Action::kBackward) {
      flowing = training_->backward(call, flowing, saved);
      saved.clear();
    } else {
      flowing = pass_.finish(call, flowing);
    }
  }

  // An entry's tensors beyond those that its layout counts are a few bytes each, and stay.
  std::vector<at::Tensor*> tensors_with(StashPolicy policy, const plan::Operation& operation) {
    std::vector<at::Tensor*> tensors;
    SavedActivations& saved = held(operation).saved;
    for (size_t entry = 0; entry < saved.size(); ++entry) {
      if (activations_->saved[operation.block][entry] != policy) continue;
      const size_t counted = store_.layout().blocks[operation.block].saved[entry].tensors;
      for (size_t i = 0; i < std::min(counted, saved[entry].size()); ++i) {
        if (saved[entry][i].defined()) tensors.push_back(&saved[entry][i]);
      }
    }
    return tensors;
  }

  const ParameterStore& store_;
  Pass& pass_;
  TrainingPass* training_;
  const plan::ActivationPlan* activations_;  // null with it
  int64_t first_;                            // of its micro-batches, among the pass's

  std::vector<at::Tensor> flowing_;      // by micro-batch: the hidden state, and later its gradient
  std::vector<std::vector<Held>> held_;  // by block and micro-batch
  std::vector<Buffer> weights_;          // by unit
  std::vector<Buffer> gradients_;
};

}  // namespace

StepResult ScheduleDriver::step(TrainingPass& pass, int sweeps, StepSettings settings) {
  check(!is_gathered(), "a step would leave the gathered weights stale");
  check(sweeps >= 1 && sweeps <= store_.plan().split.sweeps, "the plan has no room for ", sweeps,
        " sweeps");
  const kernels::ComputeScope scope = store_.compute_scope();
  store_.begin_step(std::move(settings));
  run_sweeps(pass, &pass, sweeps, Weights::kOwn);
  return store_.finish_step();
}

void ScheduleDriver::evaluate(Pass& pass, int sweeps, Weights weights) {
  const kernels::ComputeScope scope = store_.compute_scope();
  if (is_gathered() && weights == Weights::kOwn) return evaluate_gathered(pass);
  run_sweeps(pass, nullptr, sweeps, weights);
  store_.drain();
}

void ScheduleDriver::run_sweeps(Pass& pass, TrainingPass* training, int sweeps, Weights weights) {
  const std::vector<int64_t> sizes = pass.micro_batch_sizes();
  const int64_t count = std::ssize(sizes);
  const int64_t each = store_.plan().split.sweep;
  check(count <= sweeps * each, count, " micro-batches are more than the plan has room for");
  for (int sweep = 0; sweep < sweeps; ++sweep) {
    const int64_t first = std::min(sweep * each, count);
    const auto own = std::span(sizes).subspan(first, std::min(each, count - first));
    const plan::SweepKind kind{.training = training != nullptr,
                               .first = sweep == 0,
                               .last = sweep + 1 == sweeps,
                               .shadow = weights == Weights::kShadow};
    store_.submit(store_.schedules().sweep(kind, own),
                  std::make_unique<Sweep>(store_, pass, training, first, own));
  }
}

void ScheduleDriver::evaluate_gathered(Pass& pass) const {
  const plan::ModelLayout& layout = store_.layout();
  std::vector<Buffer> weights(gathered_.size());
  std::ranges::transform(gathered_, weights.begin(),
                         [](const at::Tensor& unit) { return kernels::buffer_of(unit); });
  const int64_t micro_batches = std::ssize(pass.micro_batch_sizes());
  for (int64_t batch = 0; batch < micro_batches; ++batch) {
    BlockCall call{{layout, store_.device(), weights, {}, /*has_all_parts=*/true}, 0, batch};
    at::Tensor hidden;
    for (; call.index + 1 < std::ssize(layout.blocks); ++call.index) {
      SavedActivations saved(layout.blocks[call.index].saved.size());
      hidden = pass.forward(call, hidden, saved);
    }
    pass.finish(call, hidden);
  }
}

void ScheduleDriver::with_weights_gathered(const std::function<void()>& work) {
  if (is_gathered()) return work();
  const auto release = c10::make_scope_exit([this] { gathered_.clear(); });
  {
    const kernels::ComputeScope scope = store_.compute_scope();
    for (int unit = 0; unit < std::ssize(store_.layout().units); ++unit)
      gathered_.push_back(store_.acquire(unit));
  }
  work();
}

}  // namespace sluice::engine
