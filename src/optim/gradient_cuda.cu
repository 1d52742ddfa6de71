#include <algorithm>

#include <cub/block/block_reduce.cuh>

#include "core/cuda_device.h"
#include "core/pack.h"
#include "src/optim/gradient_kernel.h"

namespace sluice::optim {
namespace {

constexpr int kThreads = 256;
// Enough to fill a GPU several times, and few enough that their atomic additions cost nothing.
constexpr int64_t kMaxBlocks = 4096;

template <int kWidth, class Sum>
__global__ void __launch_bounds__(kThreads)
    accumulate_kernel(AccumulateMode mode, const float* part, Sum* sum, int64_t end,
                      double* squared_norm) {
  const int64_t stride = int64_t{gridDim.x} * kThreads * kWidth;
  double own = 0;
  for (int64_t i = ((int64_t{blockIdx.x} * kThreads) + threadIdx.x) * kWidth; i < end;
       i += stride) {
    const auto parts = load_pack<kWidth>(part + i);
    Pack<Sum, kWidth> sums{};
    if (mode == AccumulateMode::kAdd) sums = load_pack<kWidth>(sum + i);
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      own += square(accumulate_element(mode, parts.values[lane], sums.values[lane]));
    }
    if (mode != AccumulateMode::kMeasure) store_pack(sums, sum + i);
  }
  if (squared_norm == nullptr) return;

  using BlockReduce = cub::BlockReduce<double, kThreads>;
  __shared__ BlockReduce::TempStorage storage;
  const double of_block = BlockReduce(storage).Sum(own);
  if (threadIdx.x == 0) atomicAdd(squared_norm, of_block);
}

template <int kWidth, class Sum>
void launch(const GradientAccumulation& work, int64_t begin, int64_t end, Stream& stream) {
  if (begin == end) return;
  const auto blocks =
      static_cast<int>(std::min(kMaxBlocks, ceil_div(end - begin, kThreads * kWidth)));
  accumulate_kernel<kWidth><<<blocks, kThreads, 0, cuda_stream_of(stream)>>>(
      mode_of(work), work.part.as<float>() + begin, work.sum.as<Sum>() + begin, end - begin,
      work.squared_norm.empty() ? nullptr : work.squared_norm.as<double>());
  check_launch("the accumulation of a gradient");
}

}  // namespace

void accumulate_gradient_cuda(const GradientAccumulation& work, Stream& stream) {
  with_element_type(work.sum.dtype, [&](auto tag) {
    using Sum = decltype(tag);
    const int64_t elements = work.sum.elements;
    const int64_t packed = packed_elements(elements, work.part.as<float>(), work.sum.as<Sum>());
    launch<kPackWidth, Sum>(work, 0, packed, stream);
    launch<1, Sum>(work, packed, elements, stream);
  });
}

}  // namespace sluice::optim
