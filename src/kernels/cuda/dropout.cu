#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

template <class P>
__global__ void dropout_kernel(int packs, P* values, const int64_t* token_ids, RandomKey key,
                               float probability) {
  P* row = values + int64_t{blockIdx.x} * packs;
  const RandomKey of_token = key.with(static_cast<uint64_t>(token_ids[blockIdx.x]));
  const float scale = 1 / (1 - probability);
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    P x = row[i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      x.set(j, x[j] * (of_token.uniform(i * P::kSize + j) < probability ? 0 : scale));
    }
    row[i] = x;
  }
}

}  // namespace

void dropout(Buffer values, Buffer token_ids, RandomKey key, float probability) {
  const int64_t width = values.elements / token_ids.elements;
  with_pack(values.dtype, {width}, {values.data}, [&](auto pack) {
    using P = decltype(pack);
    const int packs = narrow<int>(width / P::kSize);
    dropout_kernel<<<narrow<unsigned>(token_ids.elements), threads_for(packs), 0,
                     current_stream()>>>(packs, values.as<P>(), token_ids.as<int64_t>(), key,
                                         probability);
  });
  check_launch("dropout");
}

}  // namespace sluice::kernels::cuda
