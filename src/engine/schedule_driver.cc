#include "src/engine/schedule_driver.h"

#include <algorithm>
#include <memory>
#include <utility>

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

namespace sluice::engine {
namespace {

// The tensors of one sweep, and the operations on the compute queue that make and use them.
// Micro-batches beyond the pass's are skipped, so a rank with few rows runs the same schedule.
class Sweep final : public Compute {
 public:
  // `training` is the same pass, or null if it goes only forward.
  Sweep(const ParameterStore& store, int index, Pass& pass, TrainingPass* training)
      : store_(store),
        pass_(pass),
        training_(training),
        first_(int64_t{index} * store.plan().split.sweep),
        flowing_(std::clamp<int64_t>(pass.micro_batches() - first_, 0, store.plan().split.sweep)),
        held_(store.layout().blocks.size(), std::vector<Held>(flowing_.size())),
        weights_(store.layout().units.size()),
        gradients_(weights_.size()) {}

  void run(const plan::Operation& operation) override {
    if (is_skipped(operation)) return;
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
    if (is_skipped(operation)) return {};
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

  bool is_skipped(const plan::Operation& operation) const {
    return operation.micro_batch >= std::ssize(flowing_);
  }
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
      const std::vector<StashPolicy>& policies = store_.plan().saved[operation.block];
      saved.resize(policies.size());
      flowing = pass_.forward(call, flowing, saved);
      for (size_t entry = 0; entry < saved.size(); ++entry) {
        if (training_ == nullptr || policies[entry] == StashPolicy::kRecompute)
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
      if (store_.plan().saved[operation.block][entry] != policy) continue;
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
  int64_t first_;  // of its micro-batches, among the pass's

  std::vector<at::Tensor> flowing_;      // by micro-batch: the hidden state, and later its gradient
  std::vector<std::vector<Held>> held_;  // by block and micro-batch
  std::vector<Buffer> weights_;          // by unit
  std::vector<Buffer> gradients_;
};

void require_room(const Pass& pass, const plan::Plan& plan, int sweeps) {
  check(pass.micro_batches() <= int64_t{sweeps} * plan.split.sweep, pass.micro_batches(),
        " micro-batches are more than the plan has room for");
}

}  // namespace

StepResult ScheduleDriver::step(TrainingPass& pass, StepSettings settings) {
  check(!is_gathered(), "a step would leave the gathered weights stale");
  const int sweeps = store_.plan().split.sweeps();
  require_room(pass, store_.plan(), sweeps);
  const kernels::ComputeScope scope = store_.compute_scope();
  store_.begin_step(std::move(settings));
  for (int sweep = 0; sweep < sweeps; ++sweep) {
    store_.submit(store_.schedules().sweep(sweep),
                  std::make_unique<Sweep>(store_, sweep, pass, &pass));
  }
  return store_.finish_step();
}

void ScheduleDriver::evaluate(Pass& pass, Weights weights, std::optional<int> sweeps) {
  const kernels::ComputeScope scope = store_.compute_scope();
  if (is_gathered() && weights == Weights::kOwn) return evaluate_gathered(pass);
  const plan::Schedule& schedule =
      weights == Weights::kOwn ? store_.schedules().evaluation : store_.schedules().shadow;
  const int count = sweeps.value_or(store_.plan().split.sweeps());
  require_room(pass, store_.plan(), count);
  for (int sweep = 0; sweep < count; ++sweep) {
    store_.submit(schedule, std::make_unique<Sweep>(store_, sweep, pass, nullptr));
  }
  store_.drain();
}

void ScheduleDriver::evaluate_gathered(Pass& pass) const {
  const plan::ModelLayout& layout = store_.layout();
  std::vector<Buffer> weights(gathered_.size());
  std::ranges::transform(gathered_, weights.begin(),
                         [](const at::Tensor& unit) { return kernels::buffer_of(unit); });
  for (int64_t batch = 0; batch < pass.micro_batches(); ++batch) {
    BlockCall call{{layout, store_.device(), weights}, 0, batch};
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
