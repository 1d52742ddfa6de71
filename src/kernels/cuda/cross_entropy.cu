#include <cfloat>

#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

// Large blocks keep few rows in flight, so more of a row is still in L2 for the second pass.
constexpr int kThreads = 1024;

// A block takes a row: one pass for its log-sum-exp, and one that replaces it by its gradient.
template <class P, bool kCapped>
__global__ void __launch_bounds__(kThreads)
    cross_entropy_kernel(int packs, int vocabulary, float cap, P* logits, const int32_t* targets,
                         const float* weights, float* log_probabilities, float* hits) {
  const float inverse = kCapped ? 1 / cap : 0;
  const auto capped = [=](float x) { return kCapped ? cap * fast_tanh(x * inverse) : x; };
  P* row = logits + int64_t{blockIdx.x} * packs;
  const int target = targets[blockIdx.x];
  if (target == kUntrained) {
    if (threadIdx.x == 0) log_probabilities[blockIdx.x] = hits[blockIdx.x] = 0;
    for (int i = threadIdx.x; weights != nullptr && i < packs; i += blockDim.x) row[i] = P{};
    return;
  }

  // A running maximum, and the sum of exponentials relative to it.
  float largest = -FLT_MAX;
  float sum = 0;
  float chosen = 0;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    const P pack = row[i];
    float x[P::kSize];
    float new_largest = largest;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      x[j] = i * P::kSize + j < vocabulary ? capped(pack[j]) : -INFINITY;
      new_largest = fmaxf(new_largest, x[j]);
      if (i * P::kSize + j == target) chosen = x[j];
    }
    sum *= __expf(largest - new_largest);
    largest = new_largest;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) sum += __expf(x[j] - largest);
  }
  const float row_largest = max_block(largest);
  const float log_sum = row_largest + logf(sum_block(sum * __expf(largest - row_largest)));
  if (threadIdx.x == target / P::kSize % blockDim.x) {
    log_probabilities[blockIdx.x] = chosen - log_sum;
    hits[blockIdx.x] = chosen == row_largest ? 1 : 0;
  }
  if (weights == nullptr) return;

  const float weight = weights[blockIdx.x];
  // Backwards, to start with what was read last. A thread keeps to its own packs.
  const int rounds = (packs - 1) / static_cast<int>(blockDim.x);
  for (int i = rounds * blockDim.x + threadIdx.x; i >= 0; i -= static_cast<int>(blockDim.x)) {
    if (i >= packs) continue;
    P x = row[i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const int column = i * P::kSize + j;
      const float logit = capped(x[j]);
      const float probability = column < vocabulary ? __expf(logit - log_sum) : 0;
      const float slope = kCapped ? 1 - (logit * inverse) * (logit * inverse) : 1;
      x.set(j, weight * ((column == target ? 1.0F : 0.0F) - probability) * slope);
    }
    row[i] = x;
  }
}

}  // namespace

void cross_entropy(Buffer logits, int64_t vocabulary, float cap, Buffer targets, Buffer weights,
                   Buffer log_probabilities, Buffer hits) {
  const int64_t width = logits.elements / targets.elements;
  with_pack(logits.dtype, {width}, {logits.data}, [&](auto pack) {
    using P = decltype(pack);
    const int packs = narrow<int>(width / P::kSize);
    const auto kernel = cap > 0 ? cross_entropy_kernel<P, true> : cross_entropy_kernel<P, false>;
    kernel<<<narrow<unsigned>(targets.elements), threads_for(packs, kThreads), 0,
             current_stream()>>>(packs, narrow<int>(vocabulary), cap, logits.as<P>(),
                                 targets.as<int32_t>(), weights.as<float>(),
                                 log_probabilities.as<float>(), hits.as<float>());
  });
  check_launch("cross-entropy");
}

}  // namespace sluice::kernels::cuda
