#include "src/optim/gradient.h"

#include <algorithm>
#include <atomic>

#include "core/host_stream.h"
#include "sluice/core/error.h"
#include "src/optim/gradient_kernel.h"

namespace sluice::optim {
namespace {

void check_accumulation(const GradientAccumulation& work) {
  const auto& [part, sum, add, squared_norm] = work;
  check(part.dtype == DType::kFp32 && is_fp32_or_bf16(sum.dtype) && part.elements == sum.elements,
        "accumulating ", part.elements, " ", name_of(part.dtype), " into ", sum.elements, " ",
        name_of(sum.dtype));
  check(sum.dtype == DType::kFp32 || mode_of(work) == AccumulateMode::kAssign,
        "a bf16 gradient can be neither added to nor rounded in place");
  check(squared_norm.empty() || (squared_norm.dtype == DType::kFp64 && squared_norm.elements == 1),
        "a squared norm of ", squared_norm.elements, " ", name_of(squared_norm.dtype));
}

}  // namespace

void accumulate_gradient(const GradientAccumulation& work, Stream& stream) {
  if (work.part.empty() && work.sum.empty()) return;
  check_accumulation(work);
  if (mode_of(work) == AccumulateMode::kMeasure && work.squared_norm.empty()) return;
#ifdef SLUICE_WITH_CUDA
  if (stream.kind() == DeviceKind::kCuda) return accumulate_gradient_cuda(work, stream);
#endif
  HostStream::from(stream).submit([work] {
    const double squared_norm = accumulate_gradient_simd(work);
    if (!work.squared_norm.empty())
      std::atomic_ref(*work.squared_norm.as<double>()) += squared_norm;
  });
}

float clip_scale(float norm, double clip_norm) {
  if (clip_norm == 0) return 1;
  return std::min(static_cast<float>(clip_norm) / (norm + 1e-6F), 1.0F);
}

}  // namespace sluice::optim
