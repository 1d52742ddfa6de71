#include "src/plan/activation_policy.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <utility>
#include <vector>

#include "src/plan/step_time.h"

namespace sluice::plan {
namespace {

// An activation that is recomputed, and the time that keeping it would save.
struct Saving {
  size_t block;
  size_t entry;
  int64_t bytes_per_token;
  double seconds_per_byte;
};

// Best first. Among equals, later blocks come first: they hold the memory for the shortest time.
std::vector<Saving> rank_savings(const ModelLayout& model, const Plan& plan,
                                 const ActivationPlan& activations, const Rates& rates) {
  std::vector<Saving> savings;
  for (size_t block = model.blocks.size(); block-- > 0;) {
    for (size_t index = 0; index < activations.saved[block].size(); ++index) {
      if (activations.saved[block][index] != StashPolicy::kRecompute) continue;
      const SavedEntry& entry = model.blocks[block].saved[index];
      savings.push_back({block, index, entry.bytes_per_token,
                         seconds_of(on_usual_data(entry.cost, model, block, plan.data), rates) /
                             static_cast<double>(entry.bytes_per_token)});
    }
  }
  std::ranges::stable_sort(savings, std::greater<>(), &Saving::seconds_per_byte);
  return savings;
}

class Spender {
 public:
  // `activations` is one of the plan's.
  Spender(const ModelLayout& model, const Machine& machine, const Plan& plan,
          ActivationPlan& activations)
      : model_(model),
        machine_(machine),
        plan_(plan),
        activations_(activations),
        savings_(rank_savings(model, plan, activations, machine.rates)),
        allocated_(total_bytes(list_allocations(model, plan))),
        earlier_peak_(predict_tensor_bytes(model, plan)) {}

  // Leaves `headroom` of the device free. Returns whether nothing is recomputed any more.
  bool keep(int64_t headroom) {
    bool all = true;
    for (const Saving& saving : savings_) {
      if (policy_of(saving) != StashPolicy::kRecompute) continue;
      all = try_policy(saving, StashPolicy::kKeep, headroom) && all;
    }
    return all;
  }

  void swap_out(StashPolicy policy) {
    const Rates& rates = machine_.rates;
    const double rate =
        policy == StashPolicy::kHost
            ? rates.link_bytes
            : std::min(rates.link_bytes, rates.disk_write_bytes / machine_.ranks_per_node);
    std::vector<int64_t> room(model_.blocks.size());
    for (size_t block = 0; block < room.size(); ++block) room[block] = hidden_bytes(block, rate);
    for (const Saving& saving : savings_) {
      if (policy_of(saving) == StashPolicy::kRecompute &&
          saving.bytes_per_token <= room[saving.block] && try_policy(saving, policy, 0)) {
        room[saving.block] -= saving.bytes_per_token;
      }
    }
  }

  // What the swaps in flight may take of the device.
  int64_t swap_headroom() const {
    int64_t most = 0;
    for (size_t block = 0; block < model_.blocks.size(); ++block) {
      if (!activations_.saved[block].empty()) {
        most = std::max(most, hidden_bytes(block, machine_.rates.link_bytes));
      }
    }
    return most * activations_.size.micro_tokens;
  }

 private:
  StashPolicy& policy_of(const Saving& it) { return activations_.saved[it.block][it.entry]; }

  // How many more bytes a token can leave the device under the block's forward. Swaps get half of
  // the link: weights, gradients and the update use it too.
  int64_t hidden_bytes(size_t block, double rate) const {
    const BlockLayout& layout = model_.blocks[block];
    const Cost forward = on_usual_data(layout.forward, model_, block, plan_.data);
    auto bytes = static_cast<int64_t>(seconds_of(forward, machine_.rates) * rate / 2);
    int64_t all_saved = 0;
    for (size_t entry = 0; entry < layout.saved.size(); ++entry) {
      all_saved += layout.saved[entry].bytes_per_token;
      if (activations_.saved[block][entry] >= StashPolicy::kHost) {
        bytes -= layout.saved[entry].bytes_per_token;
      }
    }
    return std::min(bytes, all_saved);
  }

  bool try_policy(const Saving& saving, StashPolicy policy, int64_t headroom) {
    const auto swap_bytes = [&] {
      return swap_place(model_, plan_, policy, narrow<int>(saving.block)).elements;
    };
    const int64_t before = swap_bytes();
    policy_of(saving) = policy;
    TierBytes allocated = allocated_;
    if (policy != StashPolicy::kKeep) {
      allocated[policy == StashPolicy::kHost ? Tier::kHost : Tier::kNvme] += swap_bytes() - before;
    }
    TierBytes total = allocated;
    total[Tier::kDevice] +=
        std::max(earlier_peak_, predict_tensor_bytes(model_, plan_, activations_) + headroom);
    if (!machine_.holds(total)) {
      policy_of(saving) = StashPolicy::kRecompute;
      return false;
    }
    allocated_ = allocated;
    return true;
  }

  const ModelLayout& model_;
  const Machine& machine_;
  const Plan& plan_;
  ActivationPlan& activations_;
  std::vector<Saving> savings_;
  TierBytes allocated_;
  int64_t earlier_peak_;  // of tensors, in sweeps of any size
};

ActivationPlan entry_by_entry(const ModelLayout& model, SweepSize size,
                              const std::function<StashPolicy(const SavedEntry&)>& policy_of) {
  ActivationPlan activations{size};
  for (const BlockLayout& block : model.blocks) {
    std::ranges::transform(block.saved, std::back_inserter(activations.saved.emplace_back()),
                           policy_of);
  }
  return activations;
}

void spend_freely(const ModelLayout& model, const Machine& machine, const Plan& plan,
                  ActivationPlan& activations) {
  const ActivationPlan smallest = std::exchange(
      activations,
      uniform_activations(model, activations.size, StashPolicy::kKeep, StashPolicy::kKeep));
  if (machine.holds(predict_bytes(model, plan))) return;
  activations = smallest;
  if (Spender(model, machine, plan, activations).keep(0)) return;
  activations = smallest;

  Spender spender(model, machine, plan, activations);
  spender.keep(spender.swap_headroom());
  spender.swap_out(StashPolicy::kHost);
  bool disk_is_idle = true;
  for (int unit = 0; unit < std::ssize(plan.units); ++unit) {
    disk_is_idle = disk_is_idle && !plan.updates_from_disk(unit);
  }
  if (disk_is_idle) spender.swap_out(StashPolicy::kNvme);
  spender.keep(0);
}

}  // namespace

ActivationPlan uniform_activations(const ModelLayout& model, SweepSize size,
                                   StashPolicy recomputable, StashPolicy other) {
  return entry_by_entry(model, size, [&](const SavedEntry& entry) {
    return entry.recomputable ? recomputable : other;
  });
}

void set_activation_policies(const ModelLayout& model, StashPolicy recomputable, StashPolicy other,
                             Plan& plan) {
  plan.activations.clear();
  for (const StepSize& step : plan.data.bounds) {
    const SweepSize size = plan.split.sweep_in(step, model);
    if (!plan.activations.empty() && plan.activations.back().size == size) continue;
    plan.activations.push_back(uniform_activations(model, size, recomputable, other));
  }
}

ActivationPlan keep_all_but_the_cheap(const ModelLayout& model, SweepSize size) {
  return entry_by_entry(model, size, [](const SavedEntry& entry) {
    const bool cheap = entry.cost.flops == 0 && entry.cost.attention_flops == 0;
    return entry.recomputable && cheap ? StashPolicy::kRecompute : StashPolicy::kKeep;
  });
}

void reduce_recomputation(const ModelLayout& model, const Machine& machine,
                          std::optional<StashPolicy> only, Plan& plan) {
  for (ActivationPlan& activations : plan.activations) {
    if (!only) {
      spend_freely(model, machine, plan, activations);
    } else if (*only >= StashPolicy::kHost) {
      Spender(model, machine, plan, activations).swap_out(*only);
    }
  }
}

}  // namespace sluice::plan
