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
  double collectives = 0;  // within a node
  double network = 0;
  double update = 0;
  double all_to_alls = 0;  // the part of `compute` that waits for them

  Load beside(const Load& other) const {
    return {compute + other.compute, to_device + other.to_device,     to_host + other.to_host,
            disk + other.disk,       collectives + other.collectives, network + other.network,
            update + other.update,   all_to_alls + other.all_to_alls};
  }

  StepTime busiest() const {
    const std::array<StepTime, 6> all{{{compute, "compute"},
                                       {std::max(to_device, to_host), "PCIe"},
                                       {disk, "the disk"},
                                       {collectives, "collectives"},
                                       {network, "the network"},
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
  Load replicas;  // beside the last backward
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
  // `each` is a member's bytes. A reduce-scatter moves as much as a gather, and an all-reduce is
  // one of each. NCCL's rings bring every byte into a node only once, where MPI's ranks fetch their
  // own.
  void gather(Load& load, double each, int members, int stride) const {
    const int local = machine_.members_on_a_node(members, stride);
    double remote = members - local;
    if (remote > 0 && machine_.device == DeviceKind::kCuda) remote = (members - 1.0) / local;
    load.collectives += each * (members - 1 - remote) / rates_.node_collective_bytes;
    load.network += each * remote / rates_.network_bytes;
  }
  void gather_unit(Load& load, double each, int unit) const {
    gather(load, each, gathered_shards(unit), model_.units[unit].parts);
  }
  int gathered_shards(int unit) const { return plan_.gathered_shards(model_.units[unit]); }
  double shard_bytes(int unit, DType dtype) const {
    return static_cast<double>(model_.units[unit].shard_elements(plan_.mesh.shards) *
                               size_of(dtype));
  }
  double weight_bytes(int unit) const {
    return static_cast<double>(shard_place(model_, plan_, Space::kWeights, unit).end());
  }

  // Compute waits for these, so they count as its own time.
  void add_all_to_alls(double bytes, double times_in_backward, int members) {
    const int local = machine_.members_on_a_node(members);
    const double within = bytes * (local - 1) / members / rates_.node_collective_bytes;
    const double between = bytes * (members - local) / members / rates_.network_bytes;
    for (const auto& [load, times] : {std::pair(&forward, 1.0), {&backward, times_in_backward}}) {
      load->compute += times * std::max(within, between);
      load->all_to_alls += times * std::max(within, between);
      load->network += times * between;
    }
  }

  void add_block(size_t index) {
    const BlockLayout& block = model_.blocks[index];
    const double tokens =
        static_cast<double>(plan_.data.usual.tokens) / model_.sequence_parallel / sweeps_;
    const double work = tokens * plan_.data.busiest_work;  // that all ranks wait for
    const auto usual = [&](const Cost& cost) {
      return on_usual_data(cost, model_, index, plan_.data);
    };
    // Attention's backward makes its probabilities again, which is half a forward more.
    const Cost cost = usual(block.forward);
    forward.compute += work * seconds_of(cost, rates_);
    const double fp8_share = cost.flops > 0 ? cost.fp8_flops / cost.flops : 0;
    backward.compute += work * seconds_of({.flops = cost.backward_flops(),
                                           .attention_flops = 2.5 * cost.attention_flops,
                                           .bytes = 2 * cost.bytes,
                                           .fp8_flops = fp8_share * cost.backward_flops()},
                                          rates_);
    backward.compute += work * seconds_of(block.repeated, rates_);
    backward.compute +=
        block.bytes_per_micro_batch * plan_.usual_micro_batches() / sweeps_ / rates_.device_bytes;
    add_all_to_alls(tokens * static_cast<double>(block.exchanged_bytes_per_token), 2,
                    model_.sequence_parallel);
    add_all_to_alls(tokens * static_cast<double>(block.routed_bytes_per_token), 1.5,
                    model_.expert_parallel);
    for (size_t entry = 0; entry < block.saved.size(); ++entry) {
      const StashPolicy policy = plan_.activations.front().saved[index][entry];
      if (policy == StashPolicy::kRecompute) {
        backward.compute += work * seconds_of(usual(block.saved[entry].cost), rates_);
      } else if (policy != StashPolicy::kKeep) {
        const Tier tier = policy == StashPolicy::kHost ? Tier::kHost : Tier::kNvme;
        const double bytes = tokens * static_cast<double>(block.saved[entry].bytes_per_token);
        send(forward, tier, bytes);
        bring(backward, tier, bytes);
      }
    }
    // The head's weights, and those of the block below it, stay for their backward.
    const bool again = block.backward_reads_weights && index + 2 < model_.blocks.size();
    for (const int unit : block.units) {
      for (Load* load : {&forward, &backward}) {
        if (load == &backward && !again) continue;
        bring(*load, plan_.units[unit].weights, weight_bytes(unit));
        gather_unit(*load, weight_bytes(unit), unit);
      }
    }
  }

  void add_unit(int unit) {
    const double weights = weight_bytes(unit);
    const double gradient = shard_bytes(unit, plan_.gradient_type(model_));
    const double whole = shard_bytes(unit, DType::kFp32);
    const auto state = static_cast<double>(state_bytes(model_, plan_, unit));
    gather_unit(backward, whole, unit);
    const int copies = plan_.mesh.replicas;
    gather(plan_.autograd ? backward : replicas, 2 * whole / copies, copies, plan_.mesh.shards);
    // Every sweep but the first reads the sum so far. This is their average.
    const double earlier = gradient * (sweeps_ - 1) / sweeps_;
    if (plan_.keeps_running_sum()) {
      bring(backward, plan_.gradient_tier(unit), earlier);
    } else {
      backward.compute += ((gathered_shards(unit) + 1) * whole + gradient) / rates_.device_bytes;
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
  double all_to_alls = 0;
  double longest_stall = 0;
  const auto pass = [&](const Load& load, int times) {
    const StepTime busiest = load.busiest();
    step.seconds += times * busiest.seconds;
    step.network_bytes += times * load.network * machine.rates.network_bytes;
    compute += times * (load.compute - load.all_to_alls);
    all_to_alls += times * load.all_to_alls;
    if (const double stall = times * (busiest.seconds - load.compute); stall > longest_stall) {
      longest_stall = stall;
      step.limit = busiest.limit;
    }
  };
  const auto with_update_if = [&](Overlap mode, const Load& load) {
    return plan.overlap == mode ? load.beside(loads.update) : load;
  };
  pass(with_update_if(Overlap::kForward, loads.forward), 1);
  pass(with_update_if(Overlap::kBackward, loads.backward.beside(loads.replicas)), 1);
  pass(with_update_if(Overlap::kNone, {}), 1);
  pass(loads.forward, plan.usual_sweeps() - 1);
  pass(loads.backward, plan.usual_sweeps() - 1);
  if (all_to_alls > longest_stall) step.limit = "the all-to-alls";
  if (step.seconds < 1.1 * compute) step.limit = "compute";
  return step;
}

}  // namespace sluice::plan
