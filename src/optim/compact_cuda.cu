#include "core/cuda_device.h"
#include "sluice/core/error.h"
#include "src/optim/compact_kernel.h"

namespace sluice::optim {
namespace {

constexpr int kCompactThreads = 256;
constexpr unsigned kThreadsPerGroup = kGroupElements / kPackWidth;

// A group's threads have all read its old scale before any of them gets past this.
struct AcrossThreads {
  SLUICE_HOST_DEVICE uint32_t operator()(uint32_t highest) const {
#ifdef __CUDA_ARCH__
    const unsigned first_lane = threadIdx.x % warpSize / kThreadsPerGroup * kThreadsPerGroup;
    const unsigned members = ((1U << kThreadsPerGroup) - 1) << first_lane;
    for (unsigned distance = 1; distance < kThreadsPerGroup; distance *= 2) {
      highest = max(highest, __shfl_xor_sync(members, highest, distance));
    }
#endif
    return highest;
  }
};

template <class Update>
__global__ void __launch_bounds__(kCompactThreads) compact_kernel(Update update) {
  const int64_t i = ((int64_t{blockIdx.x} * kCompactThreads) + threadIdx.x) * kPackWidth;
  if (i < update.elements) update.template run<kPackWidth>(i, AcrossThreads());
}

}  // namespace

void compact_update_cuda(const AdamScalars& scalars, const AdamSlices& slices, Stream& stream) {
  const int blocks = narrow<int>(ceil_div(slices.weights.elements, kCompactThreads * kPackWidth));
  with_compact_update(scalars, slices, [&](const auto& update) {
    compact_kernel<<<blocks, kCompactThreads, 0, cuda_stream_of(stream)>>>(update);
  });
  check_launch("the update of compact state");
}

}  // namespace sluice::optim
