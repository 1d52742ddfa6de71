#include "src/train/summary.h"

#include "core/host.h"
#include "src/train/runtime.h"

namespace sluice {

Json summarize(Worker& worker, Status status, int64_t step) {
  const Preparation& ready = worker.ready;
  const Storage& storage = worker.engine().storage();
  TierBytes peaks = storage.bytes();  // the same on all ranks
  std::array measured{static_cast<double>(peak_tensor_bytes(*ready.device)),
                      static_cast<double>(peak_resident_bytes())};
  if (status != Status::kFailed) ready.world.all_reduce(measured, Reduction::kMax);
  peaks[Tier::kDevice] += static_cast<int64_t>(measured[0]);

  const SwapStore* disk = storage.swap_store();
  return {{"status", name_of(status)},
          {"step", step},
          {"plan", describe(ready.plan, ready.layout())},
          {"ranks", ready.world.size()},
          {"device", name_of(ready.device->kind())},
          {"device_name", ready.device->name()},
          {"collectives", ready.device->kind() == DeviceKind::kCuda ? "nccl" : "mpi"},
          {"io", disk != nullptr ? Json(name_of(disk->method())) : Json()},
          {"parameters", ready.layout().count_parameters()},
          {"trained_parameters", ready.layout().count_trained_parameters()},
          {"predicted_bytes", predict_bytes(ready.layout(), ready.plan).to_json()},
          {"peak_bytes", peaks.to_json()},
          {"peak_resident_bytes", static_cast<int64_t>(measured[1])}};
}

}  // namespace sluice
