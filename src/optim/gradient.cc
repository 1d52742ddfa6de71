#include "src/optim/gradient.h"

#include <algorithm>
#include <atomic>

#include "core/host_stream.h"
#include "sluice/core/error.h"
#include "src/optim/gradient_kernel.h"

namespace sluice {
namespace {

void check_fold(const GradientFold& fold) {
  const auto& [part, sum, add, squares] = fold;
  check(part.dtype == DType::kFp32 && is_fp32_or_bf16(sum.dtype) && part.elements == sum.elements,
        "folding ", part.elements, " ", name_of(part.dtype), " into ", sum.elements, " ",
        name_of(sum.dtype));
  check(sum.dtype == DType::kFp32 || mode_of(fold) == FoldMode::kAssign,
        "a bf16 gradient can be neither added to nor rounded in place");
  check(squares.empty() || (squares.dtype == DType::kFp64 && squares.elements == 1),
        "a sum of squares of ", squares.elements, " ", name_of(squares.dtype));
}

}  // namespace

void accumulate_gradient(const GradientFold& fold, Stream& stream) {
  if (fold.part.empty() && fold.sum.empty()) return;
  check_fold(fold);
  if (mode_of(fold) == FoldMode::kMeasure && fold.squares.empty()) return;
#ifdef SLUICE_WITH_CUDA
  if (stream.kind() == DeviceKind::kCuda) return fold_gradient_cuda(fold, stream);
#endif
  HostStream::from(stream).submit([fold] {
    const double squares = fold_gradient_simd(fold);
    if (!fold.squares.empty()) std::atomic_ref(*fold.squares.as<double>()) += squares;
  });
}

float clip_scale(float norm, double clip_norm) {
  if (clip_norm == 0) return 1;
  return std::min(static_cast<float>(clip_norm) / (norm + 1e-6F), 1.0F);
}

}  // namespace sluice
