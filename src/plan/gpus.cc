#include "src/plan/gpus.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "sluice/core/error.h"

namespace sluice::plan {
namespace {

// clang-format off
constexpr auto kGpus = std::to_array<Gpu>({
    // name        GiB    bf16     memory   PCIe  NVLink fp8    host cores
    {"h100",       79.6,  989e12,  3350e9,  64e9, 450e9, true,  128, 16},
    {"h100-pcie",  79.6,  756e12,  2000e9,  64e9, 0,     true,  128, 16},
    {"h200",       140.4, 989e12,  4800e9,  64e9, 450e9, true,  192, 16},
    {"b200",       179.0, 2250e12, 8000e9,  64e9, 900e9, true,  256, 16},
    {"a100-80gb",  80.0,  312e12,  2039e9,  32e9, 300e9, false, 128, 12},
    {"a100-40gb",  40.0,  312e12,  1555e9,  32e9, 300e9, false, 96,  12},
    {"l40s",       45.0,  362e12,  864e9,   32e9, 0,     true,  96,  12},
    {"a6000",      48.0,  155e12,  768e9,   32e9, 0,     false, 64,  8},
    {"a10",        22.5,  125e12,  600e9,   32e9, 0,     false, 64,  8},
    {"l4",         22.5,  121e12,  300e9,   32e9, 0,     true,  48,  8},
    {"rtx5090",    31.8,  209e12,  1792e9,  64e9, 0,     true,  64,  8},
    {"rtx4090",    24.0,  165e12,  1008e9,  32e9, 0,     true,  64,  8},
    {"rtx3090",    24.0,  71e12,   936e9,   32e9, 0,     false, 64,  8},
});
// clang-format on

std::string letters_and_digits(std::string_view name) {
  std::string kept;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) kept += static_cast<char>(std::tolower(letter));
  }
  return kept;
}

}  // namespace

const Gpu& Gpu::named(const std::string& name) {
  for (const Gpu& gpu : kGpus) {
    if (letters_and_digits(gpu.name) == letters_and_digits(name)) return gpu;
  }
  throw InputError("--gpu is \"", name, "\"; expected one of ", join(names()),
                   ". For another card, name the closest and set memory.device_budget");
}

std::vector<std::string> Gpu::names() {
  std::vector<std::string> all;
  all.reserve(kGpus.size());
  for (const Gpu& gpu : kGpus) all.emplace_back(gpu.name);
  return all;
}

Rates Gpu::rates() const {
  const Gpu& measured = kGpus[0];
  Rates rates = Rates::built_in(DeviceKind::kCuda, cores);
  rates.gemm_flops *= bf16_flops / measured.bf16_flops;
  rates.attention_flops *= bf16_flops / measured.bf16_flops;
  rates.device_bytes *= memory_bytes / measured.memory_bytes;
  rates.link_bytes *= pcie_bytes / measured.pcie_bytes;
  rates.node_collective_bytes =
      nvlink_bytes > 0 ? rates.node_collective_bytes * nvlink_bytes / measured.nvlink_bytes
                       : rates.link_bytes;
  return rates;
}

}  // namespace sluice::plan
