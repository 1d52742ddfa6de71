// How fast the CPU's Adam update is alone, and how much of the memory's bandwidth it uses.
#include <array>
#include <iostream>
#include <string>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "bench/main.h"
#include "core/fields.h"
#include "dist/topology.h"
#include "sluice/core/json.h"
#include "src/plan/probe/rates.h"

namespace sluice {
namespace {

// The state and a bf16 weight are read and written, and a bf16 gradient is read.
double traffic_per_parameter(StateFormat state) {
  constexpr std::array kWithTheWeight{12.0, 6.0, 5.125};
  return (2 * kWithTheWeight.at(static_cast<size_t>(state))) + 2;
}

}  // namespace

int run_benchmark(int argc, char** argv) {
  int64_t mebi_parameters = 512;
  int threads = usable_cores();
  double seconds = 3;
  std::string format = "fp32";
  CLI::App app("Measures the CPU's Adam update.", "adam_bench");
  app.add_option("--size", mebi_parameters, "In 2^20 parameters, of 14 bytes each; 512 by default")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--threads", threads, "All cores by default")->check(CLI::Range(1, 4096));
  app.add_option("--seconds", seconds, "3 by default")->check(CLI::PositiveNumber);
  app.add_option("--state", format, "As optimizer.state")
      ->check(CLI::IsMember({"fp32", "bf16", "int8"}));
  CLI11_PARSE(app, argc, argv);
  const StateFormat state = codec::choice<StateFormat>().read(format).value();

  const auto cpu = Device::open(DeviceKind::kCpu);
  const int64_t parameters = mebi_parameters * kMiB;
  const double rate =
      plan::measure_update(*cpu, {.unit_parameters = parameters,
                                  .lanes = {.host_lanes = threads, .lane_bytes = 8 * kMiB},
                                  .seconds = seconds,
                                  .state = state});
  std::cout << to_text({{"parameters", parameters},
                        {"threads", threads},
                        {"seconds", seconds},
                        {"parameters_per_second", rate},
                        {"update_bytes_per_second", rate * traffic_per_parameter(state)},
                        {"copy_bytes_per_second", plan::measure_device_memory(*cpu, threads, 1)}})
            << '\n';
  return 0;
}

}  // namespace sluice
