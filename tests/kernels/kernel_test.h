// Each operator is checked against autograd in fp64 on the CPU: there that tests the reference, and
// on a GPU the kernel.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>

#include "src/kernels/tensor.h"
#include "tests/support/devices.h"

namespace sluice::kernels {

class KernelTest : public ::testing::TestWithParam<std::tuple<DeviceKind, DType>> {
 public:
  static auto everywhere() {
    return ::testing::Combine(::testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                              ::testing::Values(DType::kFp32, DType::kBf16, DType::kFp16));
  }
  static std::string name(const ::testing::TestParamInfo<ParamType>& info) {
    return str(name_of(std::get<0>(info.param)), "_", name_of(std::get<1>(info.param)));
  }

 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == DeviceKind::kCuda) SLUICE_NEEDS_GPU();
    device_ = Device::open(std::get<0>(GetParam()));
    at::manual_seed(0);
  }

  at::Device device() const { return torch_device(*device_); }
  static at::ScalarType type() { return scalar_type(std::get<1>(GetParam())); }

  // An fp64 leaf on the CPU whose values the tested type holds exactly.
  static at::Tensor exact(at::IntArrayRef shape, double scale = 1, double shift = 0) {
    return at::randn(shape).mul_(scale).add_(shift).to(type()).to(at::kDouble).requires_grad_();
  }
  at::Tensor tested(const at::Tensor& tensor) const {
    return tensor.defined() ? tensor.detach().to(type()).to(device()).clone() : tensor;
  }
  at::Tensor on_device(const at::Tensor& tensor, at::ScalarType as) const {
    return tensor.detach().to(as).to(device()).clone();
  }

  // Within `roundings` of the result's type, in the Euclidean norm. One to bf16 moves a value by at
  // most 2^-8 of it, and to fp16 2^-11. fp32 results are given 2^-19, which covers their sums and
  // fast exponentials.
  static ::testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                             double roundings = 1) {
    if (actual.sizes() != expected.sizes()) return ::testing::AssertionFailure() << "shapes differ";
    const double narrow_unit = actual.scalar_type() == at::kBFloat16 ? 0x1p-8 : 0x1p-11;
    const double unit = actual.scalar_type() == at::kFloat ? 0x1p-19 : narrow_unit;
    const auto error = actual.cpu().to(at::kDouble).sub(expected.detach()).norm().item<double>();
    const double allowed = roundings * unit * expected.norm().item<double>();
    if (error <= allowed) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the error is " << error << ", above " << allowed;
  }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace sluice::kernels
