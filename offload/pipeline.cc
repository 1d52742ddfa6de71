#include "sluice/offload/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/host_stream.h"
#include "core/profiler_range.h"
#include "offload/lane.h"

namespace sluice {
namespace {

bool may_run(const Job& job, Tier site) {
  return job.sites == Job::Sites::kEither ||
         (job.sites == Job::Sites::kDevice) == (site == Tier::kDevice);
}

}  // namespace

int64_t PipelineShape::staging_bytes(Tier tier) const {
  if (tier == Tier::kDevice) return device_lanes_stage ? device_lanes * lane_bytes : 0;
  if (tier == Tier::kNvme) return 0;
  return ((host_lanes_stage ? host_lanes : 0) + (device_lanes_use_disk ? device_lanes : 0)) *
         lane_bytes;
}

// Guarded by the pipeline's mutex, but for `job`, which does not change.
struct Pipeline::Progress {
  Job job;
  int64_t elements = 0;
  int64_t chunk_elements = 0;
  int64_t taken = 0;
  int64_t finished = 0;
  std::exception_ptr failure;
  Promise done;
};

Pipeline::Pipeline(const std::string& name, Device& device, const PipelineShape& shape,
                   const Extent& host_staging, const Extent& device_staging, SwapStore* store)
    : name_(name),
      device_(device),
      shape_(shape),
      to_host_(std::make_unique<CopyStream>(device.make_caller_stream(name + " to host"))),
      to_device_(std::make_unique<CopyStream>(device.make_caller_stream(name + " to device"))) {
  check(shape.lane_bytes >= PipelineShape::kMinLaneBytes && shape.lane_bytes % kPageBytes == 0,
        "lanes of ", shape.lane_bytes, " bytes");
  int64_t host_used = 0;
  int64_t device_used = 0;
  const auto take = [&](bool needed, const Extent& all, int64_t& used) {
    if (!needed) return Buffer{};
    return all.memory().view(DType::kByte, shape.lane_bytes,
                             std::exchange(used, used + shape.lane_bytes));
  };
  for (int i = 0; i < shape.host_lanes + shape.device_lanes; ++i) {
    Lane::Resources own{.store = store,
                        .to_host = to_host_.get(),
                        .to_device = to_device_.get(),
                        .poison = device.chaotic()};
    if (i < shape.host_lanes) {
      own.stream = std::make_unique<HostStream>(HostStream::Runs::kOnCaller,
                                                device.delays_for(str(name, " ", i)));
      own.staging = own.disk_staging = take(shape.host_lanes_stage, host_staging, host_used);
    } else {
      own.site = Tier::kDevice;
      own.stream = device.make_caller_stream(str(name, " ", i));
      own.staging = take(shape.device_lanes_stage, device_staging, device_used);
      own.disk_staging = take(shape.device_lanes_use_disk, host_staging, host_used);
    }
    lanes_.push_back(std::make_unique<Lane>(std::move(own)));
  }
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    threads_.emplace_back([this, &lane](const std::stop_token& stop) { serve(*lane, stop); });
  }
}

Pipeline::~Pipeline() = default;

Event Pipeline::submit(Job job) {
  check((may_run(job, Tier::kHost) && shape_.host_lanes > 0) ||
            (may_run(job, Tier::kDevice) && shape_.device_lanes > 0),
        "no lane of ", name_, " can run a job");
  auto progress = std::make_shared<Progress>();
  // Chunks are multiples of `granule`: whole pages of every operand, which suits direct I/O.
  int64_t granule = kPageBytes;
  int64_t bytes_per_page = 0;  // of elements
  // Cores need chunks to share a job. A GPU needs them only for what it stages.
  const bool on_gpu = device_.kind() == DeviceKind::kCuda && job.sites == Job::Sites::kDevice;
  for (const Operand& operand : job.operands) {
    const Extent& extent = extent_of(operand);
    if (extent.empty()) continue;
    const int64_t elements = extent.elements() * operand.group;
    check(progress->elements == 0 || progress->elements == elements, "unequal operands");
    progress->elements = elements;
    granule = std::max(granule, kPageBytes * operand.group / size_of(extent.dtype()));
    if (on_gpu && is_at(operand, Tier::kDevice)) continue;
    bytes_per_page += kPageBytes * size_of(extent.dtype()) / operand.group;
  }
  check(progress->elements > 0, "a job has no operands");
  progress->chunk_elements = progress->elements;
  if (bytes_per_page > 0) {
    progress->chunk_elements = shape_.lane_bytes / bytes_per_page * kPageBytes / granule * granule;
  }
  check(progress->chunk_elements > 0, "a job's operands do not fit a lane");
  progress->job = std::move(job);
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(progress);
  }
  changed_.notify_all();
  return progress->done.event();
}

Event Pipeline::copy(const Extent& to, const Extent& from, std::vector<Event> after) {
  check(to.dtype() == from.dtype() && to.elements() == from.elements(), "an unequal copy");
  return submit({.operands = {{from, to}}, .after = std::move(after)});
}

void Pipeline::serve(Lane& lane, const std::stop_token& stop) {
  const auto next_job = [&] {
    return std::ranges::find_if(queue_, [&](auto& it) { return may_run(it->job, lane.site()); });
  };
  std::unique_lock lock(mutex_);
  // A request to stop ends the wait only when there is nothing left for this lane.
  while (changed_.wait(lock, stop, [&] { return next_job() != queue_.end(); })) {
    const auto place = next_job();
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it may leave the queue
    const std::shared_ptr<Progress> progress = *place;
    const int64_t first = progress->taken;
    const int64_t count = std::min(progress->chunk_elements, progress->elements - first);
    progress->taken += count;
    if (progress->taken == progress->elements) queue_.erase(place);

    std::exception_ptr failure = progress->failure;
    lock.unlock();
    try {
      const ProfilerRange range(name_);
      device_.attach_thread();
      if (!failure) lane.run(progress->job, first, count);
    } catch (...) {
      failure = std::current_exception();
      if (progress->job.on_failure) progress->job.on_failure(failure);
    }
    lock.lock();
    if (!progress->failure) progress->failure = failure;
    progress->finished += count;
    if (progress->finished == progress->elements) progress->done.finish(progress->failure);
  }
}

}  // namespace sluice
