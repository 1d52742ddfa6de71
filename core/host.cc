#include "core/host.h"

#include <fnmatch.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The folder that an environment variable names. The XDG rules say to ignore a relative one.
std::optional<fs::path> folder_in(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value != '/') return std::nullopt;
  return value;
}

// The number that follows `key` in a file of the kernel's, or with no key the first one.
std::optional<int64_t> number_in(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// Cached files count as used, but the kernel drops them before it kills anything.
std::optional<int64_t> room_in(const fs::path& group) {
  const bool version_2 = fs::exists(group / "memory.max");
  const auto limit = number_in(group / (version_2 ? "memory.max" : "memory.limit_in_bytes"));
  if (!limit) return std::nullopt;
  int64_t used =
      number_in(group / (version_2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const std::string key : {"active_file", "inactive_file"}) {
    used -= number_in(group / "memory.stat", version_2 ? key : "total_" + key).value_or(0);
  }
  return std::max<int64_t>(0, *limit - std::max<int64_t>(0, used));
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

fs::path user_cache_folder() {
  if (const auto cache = folder_in("XDG_CACHE_HOME")) return *cache / "sluice";
  if (const auto home = folder_in("HOME")) return *home / ".cache/sluice";
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? fs::path(user->pw_dir) / ".cache/sluice" : fs::absolute(".cache/sluice");
}

std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // A line is "ID:CONTROLLERS:PATH". Version 2 has no controllers; version 1 mounts by their names.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& child : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / child);
    }
  }
  return folders;
}

int64_t available_host_bytes(const fs::path& root) {
  int64_t bytes = number_in(root / "proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  for (const fs::path& group : cgroup_folders(root)) {
    bytes = std::min(bytes, room_in(group).value_or(bytes));
  }
  return bytes;
}

bool has_nvidia_devices() {
  if (const char* variable = std::getenv("CUDA_VISIBLE_DEVICES")) {
    const std::string_view visible = variable;
    // The last is Slurm's, for a job without GPUs.
    if (visible.empty() || visible.starts_with('-') || visible == "NoDevFiles") return false;
  }
  std::error_code ignored;
  return std::ranges::any_of(
      std::filesystem::directory_iterator("/dev", ignored), [](const std::filesystem::path& file) {
        return file == "/dev/nvidiactl" || fnmatch("/dev/nvidia[0-9]*", file.c_str(), 0) == 0;
      });
}

void require_supported_gpu(const std::string& name, int major, int minor) {
  if (major >= 8) return;
  throw InputError("the ", name, " has compute capability ", major, ".", minor,
                   ", and Sluice needs ",
                   "8.0 (Ampere) or later. Use another GPU, or set train.device=cpu");
}

int64_t peak_resident_bytes() {
  return number_in("/proc/self/status", "VmHWM:").value_or(0) * kKiB;
}

double process_age_seconds() {
  // The start is field 22, in ticks since boot. Field 2 is a name in brackets, which may hold
  // spaces.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  for (int number = 3; number < 22; ++number) fields >> field;
  double ticks = 0;
  timespec now{};
  if (!(fields >> ticks) || clock_gettime(CLOCK_BOOTTIME, &now) != 0) return 0;
  return static_cast<double>(now.tv_sec) + (static_cast<double>(now.tv_nsec) / 1e9) -
         (ticks / static_cast<double>(sysconf(_SC_CLK_TCK)));
}

}  // namespace sluice
