// How fast the CPU's Adam update is alone, and how much of the memory's bandwidth it uses.
#include <iostream>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "bench/main.h"
#include "dist/topology.h"
#include "sluice/core/json.h"
#include "src/plan/probe/rates.h"

namespace sluice {
namespace {

// The state and a bf16 weight are read and written, and a bf16 gradient is read.
constexpr int64_t kTrafficPerParameter = (2 * (plan::kStateBytesPerParameter + 2)) + 2;

}  // namespace

int run_benchmark(int argc, char** argv) {
  int64_t mebi_parameters = 512;
  int threads = usable_cores();
  double seconds = 3;
  CLI::App app("Measures the CPU's Adam update.", "adam_bench");
  app.add_option("--size", mebi_parameters, "In 2^20 parameters, of 14 bytes each; 512 by default")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--threads", threads, "All cores by default")->check(CLI::Range(1, 4096));
  app.add_option("--seconds", seconds, "3 by default")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  const auto cpu = Device::open(DeviceKind::kCpu);
  const int64_t parameters = mebi_parameters * kMiB;
  const double rate =
      plan::measure_update(*cpu, {.unit_parameters = parameters,
                                  .lanes = {.host_lanes = threads, .lane_bytes = 8 * kMiB},
                                  .seconds = seconds});
  std::cout << to_text({{"parameters", parameters},
                        {"threads", threads},
                        {"seconds", seconds},
                        {"parameters_per_second", rate},
                        {"update_bytes_per_second", rate * kTrafficPerParameter},
                        {"copy_bytes_per_second", plan::measure_device_memory(*cpu, threads, 1)}})
            << '\n';
  return 0;
}

}  // namespace sluice
