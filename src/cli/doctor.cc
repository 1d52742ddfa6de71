// `sluice doctor`: describes this machine, measures it, and saves the rates for the planner. It
// assumes that the machine is otherwise idle. Under a launcher it checks the ranks together
// instead.
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <memory>
#include <thread>

#include <nlohmann/json.hpp>

#include "core/host.h"
#include "dist/topology.h"
#include "dist/versions.h"
#include "src/cli/command.h"
#include "src/cli/job_check.h"
#include "src/plan/machine.h"
#include "src/plan/probe/rates.h"
#include "src/runtime/flops.h"
#include "src/runtime/libtorch.h"

namespace sluice::cli {
namespace {

struct DoctorOptions {
  std::vector<std::string> nvme_paths{"."};  // the disks to measure
  bool cpu_only = false;                     // else it measures the GPU, if there is one
  std::string shared = ".";                  // a folder that all ranks must see
};

constexpr double kSeconds = 0.5;  // of one measurement
constexpr double kDiskSeconds = 1;

template <class... Parts>
void row(std::string_view name, const Parts&... parts) {
  log::info("  ", std::left, std::setw(22), name, parts...);
}

void describe_versions(const std::string& version) {
  log::info("Versions");
  row("Sluice", version);
  row("LibTorch", runtime::libtorch_version());
  row("CUDA", cuda_version());
  row("NCCL", nccl_version());
  row("MPI", mpi_version());
}

void describe_machine(const Device& device) {
  log::info("Machine ", host_name());
  if (device.kind() == DeviceKind::kCuda) {
    row("GPUs", Device::count_gpus(), "; this one is ", device.name(), ", with ",
        format_bytes(device.free_bytes()), " free");
  } else {
    row("GPUs", Device::count_gpus());
  }
  row("cores", usable_cores(), " usable, of ", std::thread::hardware_concurrency());
  row("memory", format_bytes(available_host_bytes()), " available");
}

std::string ulimit(int resource, std::string (*format)(int64_t)) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return "unknown";
  return limit.rlim_cur == RLIM_INFINITY ? "none" : format(narrow<int64_t>(limit.rlim_cur));
}

// Empty if no cgroup sets one. For none, version 2 writes "max" and version 1 nearly 2^63.
std::optional<int64_t> cgroup_memory_limit() {
  constexpr int64_t kNone = int64_t{1} << 62U;
  int64_t least = kNone;
  for (const std::filesystem::path& group : cgroup_folders()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / name) >> limit) least = std::min(least, limit);
    }
  }
  return least < kNone ? std::optional(least) : std::nullopt;
}

void describe_limits() {
  log::info("Limits");
  const double quota = cpu_quota();
  const std::optional<int64_t> memory = cgroup_memory_limit();
  row("cgroup CPU", std::isinf(quota) ? "none" : format_fixed(quota, 1) + " cores");
  row("cgroup memory", memory ? format_bytes(*memory) : "none");
  row("ulimit -l", ulimit(RLIMIT_MEMLOCK, format_bytes));
  row("ulimit -v", ulimit(RLIMIT_AS, format_bytes));
  row("ulimit -f", ulimit(RLIMIT_FSIZE, format_bytes));
  row("ulimit -n", ulimit(RLIMIT_NOFILE, format_count));
}

// Prints a rate, and enters it under its key in Rates.
class Findings {
 public:
  void add(const char* key, std::string_view name, double rate, std::string_view unit) {
    const bool tera = rate >= 1e12;
    row(name, format_fixed(rate / (tera ? 1e12 : 1e9), 2), tera ? " T" : " G", unit, "/s");
    rates_[key] = rate;
  }
  const Json& rates() const { return rates_; }

  // Only these: the planner has its own values for the rest.
  void save(const std::filesystem::path& path) const {
    std::filesystem::create_directories(path.parent_path());
    replace_file(path, to_text(rates_, 2) + '\n');
    log::info("The rates are saved in ", path, ", where the planner finds them");
  }

 private:
  Json rates_;
};

void examine_disks(const std::vector<std::string>& folders, int sharers, Findings& findings) {
  log::info("Swapping to ", join(folders));
  const int64_t capacity = swap_capacity(folders);
  SwapStore store(folders,
                  std::clamp(capacity / 2 / sharers, kMiB, 4 * kGiB * std::ssize(folders)));
  const std::optional<std::string> obstacle = io_uring_obstacle();
  row("free", format_bytes(capacity));
  row("io_uring", obstacle ? "no: " + *obstacle : "yes");
  row("direct I/O", store.is_direct() ? "yes" : "no, so these rates are partly the page cache's");
  const plan::DiskRates disk = plan::measure_disk(store, kDiskSeconds);
  findings.add("disk_read_bytes", "read", disk.read, "B");
  findings.add("disk_write_bytes", "write", disk.rewrite, "B");
}

void examine_device(Device& device, int threads, Findings& findings) {
  const DType precision = device.kind() == DeviceKind::kCuda ? DType::kBf16 : DType::kFp32;
  log::info("Computing on the ", device.name());
  runtime::prepare_libtorch(device, threads);
  findings.add("gemm_flops", str(name_of(precision), " GEMM"),
               runtime::measure_gemm_flops(device, precision, 2 * kSeconds), "FLOP");
  findings.add("device_bytes", "device memory",
               plan::measure_device_memory(device, threads, kSeconds), "B");
  findings.add("link_bytes", "link, each way", plan::measure_link(device, kSeconds), "B");

  const auto update_rate = [&](int lanes) {
    // More than the caches hold, in many chunks for each lane.
    const int64_t parameters =
        std::min(std::clamp(lanes, 4, 32) * 8 * kMiB, footprint(available_host_bytes() / 64));
    return plan::measure_update(device, {.unit_parameters = parameters,
                                         .lanes = {.host_lanes = lanes, .lane_bytes = 8 * kMiB},
                                         .seconds = kSeconds});
  };
  findings.add("update_per_thread", "update, one thread", update_rate(1), " parameters");
  findings.add("update_per_node", "update, all threads", update_rate(threads), " parameters");
}

class Doctor {
 public:
  Doctor(World& world, DoctorOptions options) : world_(world), options_(std::move(options)) {}

  static bool has_begun() { return false; }

  // All ranks measure the same thing at once, as they would be busy with it in training.
  int run() {
    describe_versions(SLUICE_VERSION);
    const auto device =
        world_.open_device(options_.cpu_only ? std::optional(DeviceKind::kCpu) : std::nullopt);
    describe_machine(*device);
    describe_limits();
    Findings findings;
    const auto measure = [&] {
      world_.together([&] { examine_disks(options_.nvme_paths, world_.local_size(), findings); });
      world_.together([&] { examine_device(*device, world_.threads(), findings); });
      return findings.rates();
    };
    if (world_.size() == 1) {
      measure();
      findings.save(plan::Rates::file(device->kind()));
      return kExitDone;
    }
    const Json traits{{"Sluice", SLUICE_VERSION},   {"LibTorch", runtime::libtorch_version()},
                      {"CUDA", cuda_version()},     {"NCCL", nccl_version()},
                      {"MPI", mpi_version()},       {"device", device->name()},
                      {"threads", world_.threads()}};
    return check_job(world_, *device, traits, measure, options_.shared) ? kExitDone : kExitFailed;
  }

 private:
  World& world_;
  DoctorOptions options_;
};

}  // namespace

void add_doctor(CLI::App& app, int& status) {
  const auto options = std::make_shared<DoctorOptions>();
  CLI::App* command = app.add_subcommand(
      "doctor", "Check this machine and save its rates, or under a launcher check all ranks");
  command->add_option("--nvme", options->nvme_paths,
                      "Folders to swap to; the working one by default");
  command->add_option(
      "--shared", options->shared,
      "A folder that all ranks must see, as they must an output; the working one by default");
  command->add_flag("--cpu", options->cpu_only, "Measure the CPU, even if there is a GPU");
  command->callback([options, &status] {
    status = on_all_ranks<Doctor>([&](int /*ranks*/) { return *options; }, &Doctor::run);
  });
}

}  // namespace sluice::cli
