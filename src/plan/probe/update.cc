#include "src/plan/probe/update.h"

#include <cstring>
#include <utility>
#include <vector>

#include "sluice/offload/arena.h"
#include "sluice/offload/swap_store.h"
#include "src/optim/adam.h"
#include "src/plan/probe/timing.h"

namespace sluice {
namespace {

// Hands out an extent from its start on.
class Divider {
 public:
  explicit Divider(Extent all) : all_(all) {}

  Extent take(DType dtype, int64_t elements) {
    return all_.view(dtype, elements, std::exchange(used_, used_ + (elements * size_of(dtype))));
  }

 private:
  Extent all_;
  int64_t used_ = 0;
};

Job update_job(Divider& values, Divider& state, int64_t parameters) {
  Job job{.sites = Job::Sites::kEither};
  const Extent weights = values.take(DType::kBf16, parameters);
  job.operands.push_back({weights, weights});
  for (const DType dtype : {DType::kInt16, DType::kFp32, DType::kFp32}) {
    const Extent part = state.take(dtype, parameters);
    job.operands.push_back({part, part, /*read_ahead=*/true});
  }
  job.operands.push_back({.from = values.take(DType::kBf16, parameters)});
  job.kernel = [](std::span<const Buffer> chunks, int64_t /*first*/, Stream& stream) {
    adam_update({.lr = 1e-5}, {chunks[0], chunks[1], chunks[2], chunks[3], chunks[4]}, stream);
  };
  return job;
}

}  // namespace

double measure_update(Device& device, const UpdateTrial& trial) {
  const int64_t parameters = trial.units * trial.unit_parameters;
  const auto arena = [&](Tier tier, int64_t bytes) {
    return Arena(device, tier, bytes, trial.lanes.host_lanes);
  };
  const Arena values = arena(Tier::kHost, 2 * size_of(DType::kBf16) * parameters);
  const Arena host_state =
      arena(Tier::kHost, trial.store == nullptr ? kStateBytesPerParameter * parameters : 0);
  const Arena host_staging = arena(Tier::kHost, trial.lanes.staging_bytes(Tier::kHost));
  const Arena device_staging = arena(Tier::kDevice, trial.lanes.staging_bytes(Tier::kDevice));
  // About 0.01 in bf16. With no gradient the moments would decay to subnormals, which are slow.
  std::memset(values.extent().memory().data, 0x3C, values.extent().bytes());

  Divider free_values(values.extent());
  Divider free_state(trial.store != nullptr ? trial.store->extent() : host_state.extent());
  std::vector<Job> jobs(trial.units);
  for (Job& job : jobs) job = update_job(free_values, free_state, trial.unit_parameters);

  Pipeline lanes("update", device, trial.lanes, host_staging.extent(), device_staging.extent(),
                 trial.store);
  return static_cast<double>(parameters) * runs_per_second(trial.seconds, [&] {
           std::vector<Event> done;
           done.reserve(jobs.size());
           for (const Job& job : jobs) done.push_back(lanes.submit(job));
           Event::all_of(done).wait();
         });
}

}  // namespace sluice
