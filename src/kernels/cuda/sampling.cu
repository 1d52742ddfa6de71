// A block takes a row of logits. It finds the largest, and unless that is all that is wanted, each
// thread then adds up the weights of a run of tokens. One of them goes through its run again.
#include <cub/block/block_scan.cuh>

#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

constexpr int kThreads = 1024;

// Calls `visit(token, logit)` for every `step`-th pack, from `first` up to `end`.
template <class P, class Visit>
__device__ void for_each_logit(const P* row, int vocabulary, int first, int end, int step,
                               Visit visit) {
#pragma unroll 4
  for (int i = first; i < end; i += step) {
    const P pack = row[i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      if (i * P::kSize + j < vocabulary) visit(i * P::kSize + j, pack[j]);
    }
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads)
    draw_kernel(const P* logits, int64_t stride, int vocabulary, float temperature,
                const double* uniform, int64_t* tokens) {
  const P* row = logits + blockIdx.x * stride;
  const int packs = (vocabulary + P::kSize - 1) / P::kSize;
  const int thread = threadIdx.x;

  float best = -INFINITY;
  int chosen = 0;
  for_each_logit(row, vocabulary, thread, packs, kThreads, [&](int token, float logit) {
    if (isnan(logit)) logit = INFINITY;
    if (logit > best) chosen = token;
    best = fmaxf(best, logit);
  });
  const float largest = max_block(best);
  if (!isfinite(largest) || temperature == 0) {
    // The first among equals. Floats hold every id exactly.
    const float first = -max_block(best == largest ? -static_cast<float>(chosen) : -INFINITY);
    if (thread == 0) tokens[blockIdx.x] = isfinite(largest) ? static_cast<int>(first) : kNoToken;
    return;
  }

  // In fp64, so that rare tokens keep their share.
  const int each = (packs + kThreads - 1) / kThreads;
  const auto for_each_weight = [&, inverse = 1 / temperature](auto visit) {
    for_each_logit(
        row, vocabulary, thread * each, min(packs, (thread + 1) * each), 1,
        [&](int token, float logit) { visit(token, expf((logit - largest) * inverse)); });
  };
  double own = 0;
  for_each_weight([&](int /*token*/, float weight) { own += weight; });
  using Scan = cub::BlockScan<double, kThreads>;
  __shared__ Scan::TempStorage scratch;
  double before = 0;
  double total = 0;
  Scan(scratch).ExclusiveSum(own, before, total);

  // The token is the last that has a weight, of those that begin at the point or before it.
  const double point = total * uniform[blockIdx.x];
  const auto place = static_cast<float>(thread);
  if (max_block(own > 0 && before <= point ? place : -1) != place) return;
  for_each_weight([&](int token, float weight) {
    if (weight > 0 && before <= point) chosen = token;
    before += weight;
  });
  tokens[blockIdx.x] = chosen;
}

}  // namespace

void draw_tokens(DType dtype, const void* logits, int64_t stride, int64_t vocabulary,
                 float temperature, Buffer uniform, Buffer tokens) {
  with_pack(dtype, {stride}, {logits}, [&](auto pack) {
    using P = decltype(pack);
    draw_kernel<<<narrow<unsigned>(tokens.elements), kThreads, 0, current_stream()>>>(
        static_cast<const P*>(logits), stride / P::kSize, narrow<int>(vocabulary), temperature,
        uniform.as<double>(), tokens.as<int64_t>());
  });
  check_launch("sampling");
}

}  // namespace sluice::kernels::cuda
