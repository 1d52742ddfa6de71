#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

// A block takes a token. A thread reads both halves of its pairs before it writes either, so `to`
// may be `from`. Strides, `head` and `half` count packs.
template <class P>
__global__ void rope_kernel(P* to, int64_t to_stride, const P* from, int64_t from_stride, int heads,
                            int head, int half, const float2* table, const int32_t* positions,
                            float sign) {
  to += blockIdx.x * to_stride;
  from += blockIdx.x * from_stride;
  const auto* angles = table + int64_t{positions[blockIdx.x]} * half * P::kSize;
  for (int item = threadIdx.x; item < heads * half; item += blockDim.x) {
    const int column = item % half;
    const int at = (item / half) * head + column;
    P low = from[at];
    P high = from[at + half];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const auto [cosine, sine] = angles[column * P::kSize + j];
      const float x = low[j];
      const float y = high[j];
      low.set(j, x * cosine - y * sine * sign);
      high.set(j, y * cosine + x * sine * sign);
    }
    to[at] = low;
    to[at + half] = high;
  }
  const int unturned = to == from ? 0 : head - 2 * half;
  for (int item = threadIdx.x; item < heads * unturned; item += blockDim.x) {
    const int at = (item / unturned) * head + 2 * half + item % unturned;
    to[at] = from[at];
  }
}

}  // namespace

void rope(const RopeShape& shape, StridedHeads to, StridedHeads from, Buffer table,
          Buffer positions, bool inverse) {
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const int half = narrow<int>(shape.pairs / P::kSize);
    rope_kernel<<<narrow<unsigned>(positions.elements), threads_for(shape.heads * half), 0,
                  current_stream()>>>(
        static_cast<P*>(to.data), to.token_stride / P::kSize, static_cast<const P*>(from.data),
        from.token_stride / P::kSize, narrow<int>(shape.heads),
        narrow<int>(shape.head_dim / P::kSize), half, table.as<float2>(), positions.as<int32_t>(),
        inverse ? -1.0F : 1.0F);
  };
  with_pack(shape.dtype, {shape.pairs, shape.head_dim, to.token_stride, from.token_stride},
            {to.data, from.data}, launch);
  check_launch("RoPE");
}

}  // namespace sluice::kernels::cuda
