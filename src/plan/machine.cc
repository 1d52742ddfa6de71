#include "src/plan/machine.h"

#include "core/fields.h"
#include "core/host.h"
#include "sluice/core/error.h"
#include "sluice/core/file.h"
#include "sluice/core/log.h"

namespace sluice::plan {
namespace {

Fields fields_of(Rates& rates) {
  Fields fields;
  const auto add = [&](const char* key, double& rate) {
    fields.add(key, rate, codec::number({.excludes_min = true}), "");
  };
  add("gemm_flops", rates.gemm_flops);
  add("attention_flops", rates.attention_flops);
  add("device_bytes", rates.device_bytes);
  add("link_bytes", rates.link_bytes);
  add("update_per_thread", rates.update_per_thread);
  add("update_per_node", rates.update_per_node);
  add("disk_read_bytes", rates.disk_read_bytes);
  add("disk_write_bytes", rates.disk_write_bytes);
  add("node_collective_bytes", rates.node_collective_bytes);
  add("network_bytes", rates.network_bytes);
  return fields;
}

}  // namespace

Rates Rates::built_in(DeviceKind device, int threads) {
  const bool gpu = device == DeviceKind::kCuda;
  return {.gemm_flops = gpu ? 680e12 : 40e9 * threads,
          .attention_flops = gpu ? 400e12 : 10e9 * threads,
          .device_bytes = gpu ? 2.5e12 : 3e9 * threads,
          .link_bytes = gpu ? 25e9 : 5e9,
          .update_per_thread = 0.3e9,
          .update_per_node = 3e9,
          .disk_read_bytes = 2e9,
          .disk_write_bytes = 1.5e9,
          .node_collective_bytes = gpu ? 300e9 : 2e9,
          .network_bytes = gpu ? 25e9 : 1e9};
}

std::filesystem::path Rates::file(DeviceKind device) {
  return user_cache_folder() / str("rates-", host_name(), "-", name_of(device), ".json");
}

Rates Rates::of_this_host(DeviceKind device, int threads) {
  Rates rates = built_in(device, threads);
  try {
    const std::filesystem::path path = file(device);
    if (nearest_existing(path) == path) rates.read(read_json_object(path), str(path));
  } catch (const InputError& error) {
    log::warning(error.what(), ". Built-in rates are used; `sluice doctor` measures them again");
    return built_in(device, threads);
  }
  return rates;
}

void Rates::read(const Json& object, const std::string& source) {
  fields_of(*this).read(object, source);
}

Json Rates::to_json() const {
  Rates copy = *this;
  return fields_of(copy).to_json();
}

}  // namespace sluice::plan
