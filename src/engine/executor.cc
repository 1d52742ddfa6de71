#include "src/engine/executor.h"

#include <algorithm>
#include <utility>

#include "core/profiler_range.h"
#include "dist/watchdog.h"
#include "src/optim/gradient.h"

namespace sluice::engine {
namespace {

Pipeline make_pipeline(const char* name, const PipelineShape& shape, plan::Space staging,
                       const Storage& storage, Device& device) {
  return {name,
          device,
          shape,
          storage.whole(staging, static_cast<int>(Tier::kHost)),
          storage.whole(staging, static_cast<int>(Tier::kDevice)),
          storage.swap_store()};
}

struct Copy {
  Extent to;
  Extent from;
};

// What a kFetch, kStore, kSwapOut or kSwapIn moves.
std::vector<Copy> copies_of(const plan::Operation& operation, const Storage& storage,
                            Compute* compute) {
  if (operation.action == plan::Action::kFetch || operation.action == plan::Action::kStore) {
    return {{storage[operation.writes[0]], storage[operation.reads[0]]}};
  }
  std::vector<Copy> copies;
  for (const auto& [tensor, slot] : compute->swaps(operation)) {
    copies.push_back(operation.action == plan::Action::kSwapOut ? Copy{slot, tensor}
                                                                : Copy{tensor, slot});
  }
  return copies;
}

}  // namespace

Executor::Executor(const plan::ModelLayout& model, const plan::Plan& plan, const Storage& storage,
                   Device& device, const Groups& groups, Watchdog* watchdog)
    : model_(model),
      storage_(storage),
      device_(device),
      groups_(groups),
      watchdog_(watchdog),
      compute_(device.make_caller_stream("compute")),
      to_device_(device.make_stream("to device")),
      to_host_(device.make_stream("to host")),
      accumulate_(device.make_stream("accumulate")),
      update_lanes_(
          make_pipeline("update", plan.update_lanes, plan::Space::kUpdateStaging, storage, device)),
      transfer_lanes_(make_pipeline("transfer", plan.transfer_lanes, plan::Space::kTransferStaging,
                                    storage, device)) {}

void Executor::run(const plan::Schedule& schedule, const Inputs& inputs) {
  for (const plan::Operation& operation : schedule) {
    if (operation.action == plan::Action::kRelease && !device_.chaotic()) continue;
    if (operation.action == plan::Action::kUpdate && inputs.before_update) inputs.before_update();
    std::string label = operation.label(model_);
    const ProfilerRange range(label);
    const Waits waits = hazards_.waits_of(operation);

    Timeline::Entry entry{operation, stall_of(operation), {}, seconds_now()};
    for (const auto& wait : waits) entry.waits.push_back(wait.mark);
    if (operation.action == plan::Action::kUpdate)
      entry.waits.push_back({inputs.decision->decided.event()});
    entry.done = plan::is_in_order(operation.queue) ? run_on_stream(operation, waits, inputs)
                                                    : run_on_lanes(operation, waits, inputs);
    if (watchdog_ != nullptr) watchdog_->track(std::move(label), entry.done);
    hazards_.note(operation, timeline_.add(std::move(entry)));
  }
}

void Executor::synchronize() {
  for (const Timeline::Mark& mark : hazards_.take_all()) mark.done.wait();
  timeline_.flush();
}

Event Executor::gather(Buffer whole, const Extent& shard) {
  Communicator& group = *groups_.shards;
  const Buffer own = whole.slice(group.rank() * shard.elements(), shard.elements());
  if (shard.tier() == Tier::kNvme) {
    group.stream().wait(transfer_lanes_.copy({Tier::kDevice, own}, shard));
  } else {
    group.stream().copy(own, shard.memory());
  }
  collective_bytes_ += own.bytes() * (group.size() - 1);
  return group.all_gather(whole, own);
}

// Compute waits for these two, so LibTorch cannot give a buffer to anything else too early.
void Executor::all_to_all(Buffer to, Buffer from) {
  collective_bytes_ += to.bytes() / model_.sequence_parallel * (model_.sequence_parallel - 1);
  groups_.all->stream().wait(compute_->record());
  compute_->wait(groups_.all->all_to_all(to, from, model_.sequence_parallel));
}

void Executor::exchange(std::span<const Buffer> to, std::span<const Buffer> from) {
  Communicator& group = *groups_.other_experts;
  for (const Buffer& part : to) collective_bytes_ += part.bytes();
  collective_bytes_ -= to[group.rank()].bytes();
  group.stream().wait(compute_->record());
  compute_->wait(group.exchange(to, from));
}

Communicator* Executor::group_of(plan::Queue queue) const {
  if (queue == plan::Queue::kCollective) return groups_.shards.get();
  if (queue == plan::Queue::kExperts) return groups_.same_experts.get();
  return queue == plan::Queue::kReplicas ? groups_.replicas.get() : nullptr;
}

Stream& Executor::stream_of(plan::Queue queue) {
  if (Communicator* group = group_of(queue)) return group->stream();
  if (queue == plan::Queue::kCompute) return *compute_;
  if (queue == plan::Queue::kAccumulate) return *accumulate_;
  return queue == plan::Queue::kToDevice ? *to_device_ : *to_host_;
}

Event Executor::run_on_stream(const plan::Operation& operation, const Waits& waits,
                              const Inputs& inputs) {
  const auto read = [&](size_t i) { return storage_[operation.reads.at(i)].memory(); };
  const auto written = [&](size_t i) {
    return i < operation.writes.size() ? storage_[operation.writes[i]].memory() : Buffer{};
  };
  Communicator* group = group_of(operation.queue);
  Stream& stream = stream_of(operation.queue);
  for (const auto& wait : waits) stream.wait(wait.mark.done);

  switch (operation.action) {
    case plan::Action::kGather:
      collective_bytes_ += read(0).bytes() * (group->size() - 1);
      return group->all_gather(written(0), read(0));
    case plan::Action::kReduceScatter:
      collective_bytes_ += written(0).bytes() * (group->size() - 1);
      return group->reduce_scatter(written(0), read(0));
    case plan::Action::kAllReduce:
      collective_bytes_ += 2 * written(0).bytes() * (group->size() - 1) / group->size();
      return group->all_reduce(written(0), Reduction::kSum);
    case plan::Action::kClear:
    case plan::Action::kRelease:
      stream.fill(written(0), operation.action == plan::Action::kClear ? 0 : kPoisonByte);
      break;
    case plan::Action::kAccumulate:
      optim::accumulate_gradient({read(0), written(0), operation.add, written(1)}, stream);
      break;
    case plan::Action::kFetch:
    case plan::Action::kStore:
    case plan::Action::kSwapOut:
    case plan::Action::kSwapIn:
      for (const auto& [to, from] : copies_of(operation, storage_, inputs.compute)) {
        stream.copy(to.memory(), from.memory());
      }
      break;
    case plan::Action::kAwait: {
      Event reached = stream.record();
      reached.wait();
      return reached;
    }
    default:
      inputs.compute->run(operation);
  }
  return stream.record();
}

Event Executor::run_on_lanes(const plan::Operation& operation, const Waits& waits,
                             const Inputs& inputs) {
  std::vector<Event> after;
  for (const auto& wait : waits) after.push_back(wait.mark.done);

  if (operation.action == plan::Action::kUpdate) {
    Job job = update_job(operation, storage_, model_.units[operation.unit], groups_.shards->rank(),
                         inputs.decision);
    for (const auto& [mark, space] : waits) {
      if (plan::holds_optimizer_state(space)) job.before_read_ahead.push_back(mark.done);
    }
    job.after = std::move(after);
    job.after.push_back(inputs.decision->decided.event());
    return update_lanes_.submit(std::move(job));
  }
  if (operation.action == plan::Action::kAccumulate ||
      operation.action == plan::Action::kSnapshot) {
    Job job = operation.action == plan::Action::kSnapshot ? inputs.snapshot()
                                                          : accumulate_job(operation, storage_);
    job.after = std::move(after);
    return transfer_lanes_.submit(std::move(job));
  }
  // With nothing to copy it must still stand for its waits: later operations rely on that.
  std::vector<Event> done = after;
  for (const auto& [to, from] : copies_of(operation, storage_, inputs.compute)) {
    done.push_back(transfer_lanes_.copy(to, from, after));
  }
  return Event::all_of(done);
}

Stall Executor::stall_of(const plan::Operation& operation) const {
  if (plan::is_in_order(operation.queue)) {
    if (group_of(operation.queue) != nullptr) return Stall::kRanks;
    const bool brings_weights = operation.action == plan::Action::kFetch &&
                                operation.reads[0].space != plan::Space::kGradients;
    return brings_weights ? Stall::kWeights : Stall::kCopies;
  }
  const auto on_disk = [&](const plan::Place& place) {
    return storage_.whole(place.space, place.id).tier() == Tier::kNvme;
  };
  if (operation.action == plan::Action::kSnapshot ||
      std::ranges::any_of(operation.reads, on_disk) ||
      std::ranges::any_of(operation.writes, on_disk)) {
    return Stall::kDisk;
  }
  return operation.action == plan::Action::kUpdate ? Stall::kUpdate : Stall::kCopies;
}

}  // namespace sluice::engine
