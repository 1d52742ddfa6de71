#include "src/runtime/flops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "src/kernels/tensor.h"

namespace sluice::runtime {

double peak_flops(const Device& device, DType precision) {
  // Dense 16-bit rates. The first name that matches counts.
  constexpr std::array<std::pair<std::string_view, double>, 7> kKnown{{{"H100 PCIe", 756e12},
                                                                       {"H100 NVL", 835e12},
                                                                       {"H200 NVL", 835e12},
                                                                       {"H100", 989e12},
                                                                       {"H200", 989e12},
                                                                       {"A100", 312e12},
                                                                       {"L40S", 362e12}}};
  const std::string name = device.name();
  for (const auto& [card, flops] : kKnown) {
    if (precision != DType::kFp32 && name.find(card) != std::string::npos) return flops;
  }
  // The best of several, because a busy machine can hold up any one of them.
  double best = 0;
  for (int trial = 0; trial < 4; ++trial) {
    best = std::max(best, measure_gemm_flops(device, precision, 0.002));
  }
  return best;
}

double measure_gemm_flops(const Device& device, DType precision, double seconds) {
  const bool gpu = device.kind() == DeviceKind::kCuda;
  const int64_t side = gpu ? 4096 : 384;
  const int burst = gpu ? 16 : 1;
  const auto options =
      at::TensorOptions(kernels::scalar_type(precision)).device(kernels::torch_device(device));
  const at::Tensor factor = at::empty({side, side}, options).normal_();
  at::Tensor product = at::empty({side, side}, options);
  const auto run = [&] {
    for (int i = 0; i < burst; ++i) at::mm_out(product, factor, factor.t());
    product.select(0, 0).cpu();  // waits for the device
  };
  run();
  const double began = seconds_now();
  double flops = 0;
  for (; seconds_now() - began < seconds; flops += 2.0 * burst * std::pow(side, 3)) run();
  return flops / (seconds_now() - began);
}

}  // namespace sluice::runtime
