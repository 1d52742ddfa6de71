#include <algorithm>

#include <cub/block/block_reduce.cuh>

#include "core/cuda_device.h"
#include "core/pack.h"
#include "src/optim/gradient_kernel.h"

namespace sluice {
namespace {

constexpr int kThreads = 256;
// Enough to fill a GPU several times, and few enough that their atomic additions cost nothing.
constexpr int64_t kMaxBlocks = 4096;

template <int kWidth, class Sum>
__global__ void __launch_bounds__(kThreads)
    fold_kernel(FoldMode mode, const float* part, Sum* sum, int64_t end, double* squares) {
  const int64_t stride = int64_t{gridDim.x} * kThreads * kWidth;
  double own = 0;
  for (int64_t i = ((int64_t{blockIdx.x} * kThreads) + threadIdx.x) * kWidth; i < end;
       i += stride) {
    const auto parts = load_pack<kWidth>(part + i);
    Pack<Sum, kWidth> sums{};
    if (mode == FoldMode::kAdd) sums = load_pack<kWidth>(sum + i);
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      own += square(fold_element(mode, parts.values[lane], sums.values[lane]));
    }
    if (mode != FoldMode::kMeasure) store_pack(sums, sum + i);
  }
  if (squares == nullptr) return;

  using BlockReduce = cub::BlockReduce<double, kThreads>;
  __shared__ BlockReduce::TempStorage storage;
  const double of_block = BlockReduce(storage).Sum(own);
  if (threadIdx.x == 0) atomicAdd(squares, of_block);
}

template <int kWidth, class Sum>
void launch(const GradientFold& fold, int64_t begin, int64_t end, Stream& stream) {
  if (begin == end) return;
  const auto blocks =
      static_cast<int>(std::min(kMaxBlocks, ceil_div(end - begin, kThreads * kWidth)));
  fold_kernel<kWidth><<<blocks, kThreads, 0, cuda_stream_of(stream)>>>(
      mode_of(fold), fold.part.as<float>() + begin, fold.sum.as<Sum>() + begin, end - begin,
      fold.squares.empty() ? nullptr : fold.squares.as<double>());
  check_launch("the gradient fold");
}

}  // namespace

void fold_gradient_cuda(const GradientFold& fold, Stream& stream) {
  with_element_type(fold.sum.dtype, [&](auto tag) {
    using Sum = decltype(tag);
    const int64_t elements = fold.sum.elements;
    const int64_t packed = packed_elements(elements, fold.part.as<float>(), fold.sum.as<Sum>());
    launch<kPackWidth, Sum>(fold, 0, packed, stream);
    launch<1, Sum>(fold, packed, elements, stream);
  });
}

}  // namespace sluice
