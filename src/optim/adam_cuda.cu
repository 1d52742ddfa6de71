#include <type_traits>

#include "core/cuda_device.h"
#include "core/pack.h"
#include "sluice/core/error.h"
#include "src/optim/adam_kernel.h"

namespace sluice::optim {
namespace {

constexpr int kThreads = 256;

// A thread loads one pack of each array, updates it in registers and stores it.
template <int kWidth, class Weight, class Gradient>
__global__ void __launch_bounds__(kThreads)
    adam_kernel(AdamScalars k, AdamArrays<Weight, Gradient> arrays, int64_t decayed, int64_t begin,
                int64_t end) {
  constexpr bool kReadsWeights = !std::is_same_v<Weight, Fp16>;
  constexpr bool kHasRemainder = !std::is_same_v<Weight, float>;
  const int64_t i = begin + (((int64_t{blockIdx.x} * kThreads) + threadIdx.x) * kWidth);
  if (i >= end) return;

  Pack<Weight, kWidth> weights{};
  if constexpr (kReadsWeights) weights = load_pack<kWidth>(arrays.weights + i);
  auto first_moment = load_pack<kWidth>(arrays.first_moment + i);
  auto second_moment = load_pack<kWidth>(arrays.second_moment + i);
  const auto gradient = load_pack<kWidth>(arrays.gradient + i);
  Pack<Remainder<Weight>, kWidth> remainder{};
  if constexpr (kHasRemainder) remainder = load_pack<kWidth>(arrays.remainder + i);

  const AdamArrays<Weight, Gradient> packs{weights.values, remainder.values, first_moment.values,
                                           second_moment.values, gradient.values};
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) {
    update_element(k, i + lane < decayed ? k.decay : Decay{}, packs, lane);
  }

  store_pack(weights, arrays.weights + i);
  store_pack(first_moment, arrays.first_moment + i);
  store_pack(second_moment, arrays.second_moment + i);
  if constexpr (kHasRemainder) store_pack(remainder, arrays.remainder + i);
}

template <int kWidth, class Weight, class Gradient>
void launch(const AdamScalars& scalars, const AdamArrays<Weight, Gradient>& arrays, int64_t decayed,
            int64_t begin, int64_t end, Stream& stream) {
  if (begin == end) return;
  const int blocks = narrow<int>(ceil_div(end - begin, kThreads * kWidth));
  adam_kernel<kWidth>
      <<<blocks, kThreads, 0, cuda_stream_of(stream)>>>(scalars, arrays, decayed, begin, end);
  check_launch("the Adam update");
}

}  // namespace

void adam_update_cuda(const AdamScalars& scalars, const AdamSlices& slices, Stream& stream) {
  with_arrays(slices, [&](const auto& arrays) {
    const int64_t elements = slices.weights.elements;
    const int64_t packed =
        packed_elements(elements, arrays.weights, arrays.remainder, arrays.first_moment,
                        arrays.second_moment, arrays.gradient);
    launch<kPackWidth>(scalars, arrays, slices.decayed, 0, packed, stream);
    launch<1>(scalars, arrays, slices.decayed, packed, elements, stream);
  });
}

}  // namespace sluice::optim
