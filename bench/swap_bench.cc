// How much of the disk's own rate the swap pipeline reaches while it runs the Adam update over
// state on NVMe. Both are measured in one run, on the same files. The target is 90% or more.
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "bench/main.h"
#include "dist/topology.h"
#include "src/plan/lanes.h"
#include "src/plan/probe/rates.h"

namespace sluice {
namespace {

// A layer of a model with a billion parameters.
constexpr int64_t kMaxUnitParameters = 64 * kMiB;

struct Options {
  std::vector<std::string> folders{"."};
  int64_t bytes = 4 * kGiB;
  int threads = usable_cores();
  bool cpu_only = false;
};

// With the lanes that a run would have if its optimizer state were on NVMe and the rest on the
// host.
plan::UpdateTrial plan_trial(const Options& options, const Device& device, SwapStore& store) {
  const int64_t parameters = store.extent().bytes() / plan::kStateBytesPerParameter;
  plan::UpdateTrial trial{.units = ceil_div(parameters, kMaxUnitParameters), .store = &store};
  trial.unit_parameters = parameters / trial.units / kPageBytes * kPageBytes;

  plan::ModelLayout model{.precision = DType::kBf16};
  model.units.assign(trial.units, {.format = {DType::kBf16}, .elements = trial.unit_parameters});
  plan::Machine machine{.device = device.kind(), .threads = options.threads};
  for (const Tier tier : kTiers) machine.budgets[tier] = 64 * kGiB;
  plan::Plan plan{.device = device.kind()};
  plan.units.assign(trial.units, {Tier::kHost, Tier::kHost, Tier::kNvme});
  plan::choose_lanes(model, machine, plan);
  trial.lanes = plan.update_lanes;
  return trial;
}

Json measure(const Options& options) {
  const bool gpu = !options.cpu_only && Device::count_gpus() > 0;
  const auto device = Device::open(gpu ? DeviceKind::kCuda : DeviceKind::kCpu);
  SwapStore store(options.folders, options.bytes / kMiB * kMiB);
  const plan::UpdateTrial trial = plan_trial(options, *device, store);

  const plan::DiskRates disk = plan::measure_disk(store);
  const double parameters = plan::measure_update(*device, trial);
  const double swapped = 2 * plan::kStateBytesPerParameter * parameters;
  return {{"device", device->name()},
          {"io", name_of(store.method())},
          {"bytes", store.extent().bytes()},
          {"host_lanes", trial.lanes.host_lanes},
          {"device_lanes", trial.lanes.device_lanes},
          {"lane_bytes", trial.lanes.lane_bytes},
          {"disk_bytes_per_second",
           {{"first_write", disk.first_write},
            {"read", disk.read},
            {"rewrite", disk.rewrite},
            {"together", disk.together},
            {"round_trip", disk.round_trip()}}},
          {"parameters_per_second", parameters},
          {"pipeline_bytes_per_second", swapped},
          {"share_of_disk", swapped / disk.round_trip()}};
}

}  // namespace

int run_benchmark(int argc, char** argv) {
  Options options;
  CLI::App app("Measures the swap pipeline's share of the disk's own rate.", "swap_bench");
  app.add_option("--nvme", options.folders, "Folders to stripe over; the working one by default");
  app.add_option("--size", options.bytes, "Of the optimizer state; 4GiB by default")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true))
      ->check(CLI::Range(kMiB, 1024 * kGiB));
  app.add_option("--threads", options.threads, "Cores to plan for; all by default")
      ->check(CLI::Range(1, 4096));
  app.add_flag("--cpu", options.cpu_only, "Leave the GPU out of the update");
  CLI11_PARSE(app, argc, argv);
  std::cout << to_text(measure(options), 2) << '\n';
  return 0;
}

}  // namespace sluice
