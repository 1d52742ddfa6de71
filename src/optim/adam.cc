#include "src/optim/adam.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/host_stream.h"
#include "sluice/core/error.h"
#include "src/optim/adam_kernel.h"
#include "src/optim/compact_kernel.h"

namespace sluice::optim {
namespace {

AdamScalars scalars_of(const AdamStep& step) {
  check(step.number >= 1, "update number ", step.number);
  const auto fp32 = [](double value) { return static_cast<float>(value); };
  const OptimizerConfig& config = step.config;
  const auto [beta1, beta2] = config.betas;
  const auto t = static_cast<double>(step.number);
  return {
      .gradient_scale = step.gradient_scale,
      .beta1 = fp32(beta1),
      .one_minus_beta1 = fp32(1 - beta1),
      .beta2 = fp32(beta2),
      .one_minus_beta2 = fp32(1 - beta2),
      .root_correction = fp32(1 / std::sqrt(1 - std::pow(beta2, t))),
      // If it rounded to zero, a parameter that has had no gradient would become 0 / 0.
      .eps = std::max(fp32(config.eps), std::numeric_limits<float>::denorm_min()),
      .step_size = fp32(-step.lr / (1 - std::pow(beta1, t))),
      .decay = config.type == OptimizerType::kAdam
                   ? Decay{.l2 = fp32(config.weight_decay)}
                   : Decay{.shrink = fp32(1 - (step.lr * config.weight_decay))},
  };
}

void check_slices(StateFormat format, const AdamSlices& slices) {
  const int64_t elements = slices.gradient.elements;
  const DType gradient = slices.gradient.dtype;
  check(slices.weights.dtype == DType::kFp16 ? gradient == DType::kFp32 : is_fp32_or_bf16(gradient),
        "a gradient of ", name_of(gradient), " for weights of ", name_of(slices.weights.dtype));
  const auto expect = [&](const char* name, Buffer array, std::optional<DType> dtype,
                          int64_t group) {
    check(dtype ? array.dtype == dtype && array.elements * group == elements : array.empty(), name,
          " of ", array.elements, " ", name_of(array.dtype), " for ", elements, " parameters");
  };
  const StoredTypes master = stored_types(StatePart::kMaster, format, slices.weights.dtype);
  expect("weights", slices.weights, master.values, 1);
  expect("a remainder", slices.remainder, master.companion, 1);
  const StoredTypes moments = stored_types(StatePart::kFirstMoment, format, slices.weights.dtype);
  for (const Buffer moment : {slices.first_moment, slices.second_moment}) {
    expect("a moment", moment, moments.values, 1);
  }
  for (const Buffer scales : {slices.first_scales, slices.second_scales}) {
    expect("scales", scales, moments.companion, moments.group);
  }
  check(slices.decayed >= 0 && slices.decayed <= elements, "decay on ", slices.decayed, " of ",
        elements, " parameters");
  check(format == StateFormat::kFp32 ||
            (elements % kGroupElements == 0 && slices.decayed % kGroupElements == 0),
        "a slice splits a group");
}

}  // namespace

void adam_update(const AdamStep& step, const AdamSlices& slices, Stream& stream) {
  if (slices.weights.empty() && slices.gradient.empty()) return;
  check_slices(step.config.state, slices);
  const AdamScalars scalars = scalars_of(step);
  const bool compact = step.config.state != StateFormat::kFp32;
#ifdef SLUICE_WITH_CUDA
  if (stream.kind() == DeviceKind::kCuda) {
    return (compact ? compact_update_cuda : adam_update_cuda)(scalars, slices, stream);
  }
#endif
  HostStream::from(stream).submit(
      [=] { (compact ? compact_update_simd : adam_update_simd)(scalars, slices); });
}

}  // namespace sluice::optim
