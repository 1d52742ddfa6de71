#include "src/plan/step_time.h"

#include <algorithm>
#include <array>

#include "src/plan/lanes.h"

namespace sluice::plan {
namespace {

// Seconds for which each resource is busy.
struct Load {
  double compute = 0;
  double to_device = 0;
  double to_host = 0;
  double disk = 0;
  double collectives = 0;
  double update = 0;

  Load beside(const Load& other) const {
    return {compute + other.compute, to_device + other.to_device,     to_host + other.to_host,
            disk + other.disk,       collectives + other.collectives, update + other.update};
  }

  StepTime busiest() const {
    const std::array<StepTime, 5> all{{{compute, "compute"},
                                       {std::max(to_device, to_host), "PCIe"},
                                       {disk, "the disk"},
                                       {collectives, "collectives"},
                                       {update, "the update"}}};
    return std::ranges::max(all, {}, &StepTime::seconds);
  }
};

class Estimate {
 public:
  Estimate(const ModelLayout& model, const Plan& plan, const Machine& machine)
      : model_(model),
        plan_(plan),
        machine_(machine),
        rates_(machine.rates),
        sweeps_(plan.usual_sweeps()) {
    for (size_t block = 0; block < model.blocks.size(); ++block) add_block(block);
    for (const int unit : model.trained_units()) add_unit(unit);
  }

  Load forward;  // of one sweep, like the next
  Load backward;
  Load update;

 private:
  void on_disk(Load& load, double read, double written) const {
    load.disk += machine_.ranks_per_node *
                 ((read / rates_.disk_read_bytes) + (written / rates_.disk_write_bytes));
  }
  void bring(Load& load, Tier from, double bytes) const {
    if (from != Tier::kDevice) load.to_device += bytes / rates_.link_bytes;
    if (from == Tier::kNvme) on_disk(load, bytes, 0);
  }
  void send(Load& load, Tier to, double bytes) const {
    if (to != Tier::kDevice) load.to_host += bytes / rates_.link_bytes;
    if (to == Tier::kNvme) on_disk(load, 0, bytes);
  }
  void exchange(Load& load, double shard_bytes) const {
    load.collectives +=
        shard_bytes * (plan_.ranks - 1) /
        (machine_.spans_nodes() ? rates_.network_bytes : rates_.node_collective_bytes);
  }
  double shard_bytes(int unit, DType dtype) const {
    return static_cast<double>(model_.units[unit].shard_elements(plan_.ranks) * size_of(dtype));
  }
  double weight_bytes(int unit) const {
    return static_cast<double>(shard_place(model_, plan_, Space::kWeights, unit).end());
  }

  // Compute waits for these, so they count as its own time.
  void add_sequence_exchanges(double bytes) {
    const bool within_node = model_.sequence_parallel <= machine_.ranks_per_node;
    const double seconds = bytes * (model_.sequence_parallel - 1) / model_.sequence_parallel /
                           (within_node ? rates_.node_collective_bytes : rates_.network_bytes);
    forward.compute += seconds;
    backward.compute += 2 * seconds;
  }

  void add_block(size_t index) {
    const BlockLayout& block = model_.blocks[index];
    const double tokens =
        static_cast<double>(plan_.data.usual.tokens) / model_.sequence_parallel / sweeps_;
    const auto usual = [&](const Cost& cost) {
      return on_usual_data(cost, model_, index, plan_.data);
    };
    // Attention's backward makes its probabilities again, which is half a forward more.
    const Cost cost = usual(block.forward);
    forward.compute += tokens * seconds_of(cost, rates_);
    const double fp8_share = cost.flops > 0 ? cost.fp8_flops / cost.flops : 0;
    backward.compute += tokens * seconds_of({.flops = cost.backward_flops(),
                                             .attention_flops = 2.5 * cost.attention_flops,
                                             .bytes = 2 * cost.bytes,
                                             .fp8_flops = fp8_share * cost.backward_flops()},
                                            rates_);
    backward.compute += tokens * seconds_of(block.repeated, rates_);
    backward.compute +=
        block.bytes_per_micro_batch * plan_.usual_micro_batches() / sweeps_ / rates_.device_bytes;
    add_sequence_exchanges(tokens * static_cast<double>(block.exchanged_bytes_per_token));
    for (size_t entry = 0; entry < block.saved.size(); ++entry) {
      const StashPolicy policy = plan_.activations.front().saved[index][entry];
      if (policy == StashPolicy::kRecompute) {
        backward.compute += tokens * seconds_of(usual(block.saved[entry].cost), rates_);
      } else if (policy != StashPolicy::kKeep) {
        const Tier tier = policy == StashPolicy::kHost ? Tier::kHost : Tier::kNvme;
        const double bytes = tokens * static_cast<double>(block.saved[entry].bytes_per_token);
        send(forward, tier, bytes);
        bring(backward, tier, bytes);
      }
    }
    const bool again = block.backward_reads_weights && index + 1 < model_.blocks.size();
    for (const int unit : block.units) {
      for (Load* load : {&forward, &backward}) {
        if (load == &backward && !again) continue;
        bring(*load, plan_.units[unit].weights, weight_bytes(unit));
        exchange(*load, weight_bytes(unit));
      }
    }
  }

  void add_unit(int unit) {
    const double weights = weight_bytes(unit);
    const double gradient = shard_bytes(unit, plan_.gradient_type(model_));
    const double whole = shard_bytes(unit, DType::kFp32);
    const auto state = static_cast<double>(state_bytes(model_, plan_, unit));
    exchange(backward, whole);
    // Every sweep but the first reads the sum so far. This is their average.
    const double earlier = gradient * (sweeps_ - 1) / sweeps_;
    if (plan_.keeps_running_sum()) {
      bring(backward, plan_.gradient_tier(unit), earlier);
    } else {
      backward.compute += ((plan_.ranks + 1) * whole + gradient) / rates_.device_bytes;
      if (plan_.gradient_tier(unit) == Tier::kNvme) on_disk(backward, earlier, 0);
    }
    send(backward, plan_.gradient_tier(unit), gradient);

    const auto [weights_tier, unused, state_tier] = plan_.units[unit];
    const bool on_device = update_sites(model_, plan_, unit) == Job::Sites::kDevice;
    const auto move = [&](Tier tier, double read, double written) {
      if (tier == Tier::kNvme) on_disk(update, read, written);
      if ((tier == Tier::kDevice) == on_device) return;
      update.to_device += (on_device ? read : written) / rates_.link_bytes;
      update.to_host += (on_device ? written : read) / rates_.link_bytes;
    };
    move(weights_tier, weights, weights);
    move(plan_.gradient_tier(unit), gradient, 0);
    move(state_tier, state, state);
    if (on_device) {
      update.compute += ((2 * (weights + state)) + gradient) / rates_.device_bytes;
    } else {
      // The cores and the streamed site share the chunks, and the host's memory limits both.
      const double streamed =
          rates_.link_bytes * shard_bytes(unit, DType::kByte) / (weights + state + gradient);
      const double rate = std::min((machine_.threads * rates_.update_per_thread) + streamed,
                                   rates_.update_per_node / machine_.ranks_per_node);
      update.update += shard_bytes(unit, DType::kByte) / rate;
    }
  }

  const ModelLayout& model_;
  const Plan& plan_;
  const Machine& machine_;
  const Rates& rates_;
  int sweeps_;
};

}  // namespace

double seconds_of(const Cost& cost, const Rates& rates) {
  constexpr double kFp8Saving = 0.37;  // of a 16-bit GEMM's time, once its factors are rounded
  return ((cost.flops - (kFp8Saving * cost.fp8_flops)) / rates.gemm_flops) +
         (cost.attention_flops / rates.attention_flops) + (cost.bytes / rates.device_bytes);
}

Cost on_usual_data(Cost cost, const ModelLayout& model, size_t block, const StepSizes& data) {
  // Attention works in tiles, so a token costs as if it saw this many more.
  constexpr double kTileOverhead = 256;
  const auto reach = [&](double length) {
    return mean_reach(length, model.blocks[block].window) + kTileOverhead;
  };
  cost.attention_flops *=
      reach(data.segment_length) / reach(static_cast<double>(model.sequence_length));
  if (block + 1 < model.blocks.size()) return cost;
  for (double* part : {&cost.flops, &cost.frozen_flops, &cost.bytes}) *part *= data.trained_share;
  return cost;
}

StepTime predict_step_time(const ModelLayout& model, const Plan& plan, const Machine& machine) {
  const Estimate loads(model, plan, machine);
  StepTime step{0, "compute"};
  double compute = 0;
  double longest_stall = 0;
  const auto pass = [&](const Load& load, int times) {
    const auto [seconds, limit] = load.busiest();
    step.seconds += times * seconds;
    compute += times * load.compute;
    if (const double stall = times * (seconds - load.compute); stall > longest_stall) {
      longest_stall = stall;
      step.limit = limit;
    }
  };
  const auto with_update_if = [&](Overlap mode, const Load& load) {
    return plan.overlap == mode ? load.beside(loads.update) : load;
  };
  pass(with_update_if(Overlap::kForward, loads.forward), 1);
  pass(with_update_if(Overlap::kBackward, loads.backward), 1);
  pass(with_update_if(Overlap::kNone, {}), 1);
  pass(loads.forward, plan.usual_sweeps() - 1);
  pass(loads.backward, plan.usual_sweeps() - 1);
  if (step.seconds < 1.1 * compute) step.limit = "compute";
  return step;
}

}  // namespace sluice::plan
