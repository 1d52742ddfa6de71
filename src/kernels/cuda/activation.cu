// Each direction is a Source, in the sense of rounding.cuh. Its result is stored or rounded.
#include "src/kernels/cuda/curve.cuh"
#include "src/kernels/cuda/rounding.cuh"

namespace sluice::kernels::cuda {
namespace {

template <Activation kKind, class P>
struct Forward {
  static constexpr bool kGated = is_gated(kKind);
  static constexpr int kParts = 1;
  int packs;
  const P* input;

  __device__ Pack<P, kParts> operator()(int64_t row, int i) const {
    const int64_t at = row * packs * (kGated ? 2 : 1) + i;
    P x = input[at];
    const P up = kGated ? input[at + packs] : P{};
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) x.set(j, curve<kKind>(x[j]).value * (kGated ? up[j] : 1));
    return {{x}};
  }
};

template <Activation kKind, class P>
struct Backward {
  static constexpr bool kGated = is_gated(kKind);
  static constexpr int kParts = kGated ? 2 : 1;
  int packs;
  const P* grad_output;
  const P* input;

  __device__ Pack<P, kParts> operator()(int64_t row, int i) const {
    const int64_t at = row * packs * kParts + i;
    const P dy = grad_output[row * packs + i];
    const P x = input[at];
    const P up = kGated ? input[at + packs] : P{};
    Pack<P, kParts> grads;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const Curve point = curve<kKind>(x[j]);
      grads[0].set(j, dy[j] * point.slope * (kGated ? up[j] : 1));
      if constexpr (kGated) grads[1].set(j, dy[j] * point.value);
    }
    return grads;
  }
};

// A thread takes one pack of each part: blockIdx.x is the row, blockIdx.y the stretch of it.
template <class Source, class P>
__global__ void store_kernel(Source source, P* result) {
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= source.packs) return;
  const auto made = source(blockIdx.x, i);
#pragma unroll
  for (int part = 0; part < Source::kParts; ++part) {
    result[(int64_t{blockIdx.x} * Source::kParts + part) * source.packs + i] = made[part];
  }
}

template <template <Activation, class> class Direction, class P, class Launch, class... Inputs>
void with_source(Activation kind, int64_t width, Launch launch, Inputs... inputs) {
  using A = Activation;
  const int packs = narrow<int>(width / P::kSize);
  if (kind == A::kSwiGlu) launch(Direction<A::kSwiGlu, P>{packs, inputs.template as<P>()...});
  if (kind == A::kGeGluTanh) launch(Direction<A::kGeGluTanh, P>{packs, inputs.template as<P>()...});
  if (kind == A::kGeluTanh) launch(Direction<A::kGeluTanh, P>{packs, inputs.template as<P>()...});
  if (kind == A::kGelu) launch(Direction<A::kGelu, P>{packs, inputs.template as<P>()...});
}

template <template <Activation, class> class Direction, class... Inputs>
void store(Activation kind, int64_t width, Buffer result, Inputs... inputs) {
  with_pack(result.dtype, {width}, {result.data, inputs.data...}, [&](auto pack) {
    using P = decltype(pack);
    const auto launch = [&](auto source) {
      const dim3 grid(narrow<unsigned>(result.elements / width / source.kParts),
                      narrow<unsigned>(ceil_div(source.packs, kBlock)));
      store_kernel<<<grid, threads_for(source.packs), 0, current_stream()>>>(source,
                                                                             result.as<P>());
    };
    with_source<Direction, P>(kind, width, launch, inputs...);
  });
  check_launch("activation");
}

template <template <Activation, class> class Direction, Fp8Format kFormat, class... Inputs>
void store_rounded(Activation kind, int64_t width, const Fp8Result& result, Inputs... inputs) {
  const auto launch = [&](auto source) { rounding::launch<kFormat>(source, result); };
  with_source<Direction, rounding::Values>(kind, width, launch, inputs...);
}

}  // namespace

void activation_forward(Activation kind, int64_t width, Buffer input, Buffer output) {
  store<Forward>(kind, width, output, input);
}

void activation_forward(Activation kind, int64_t width, Buffer input, const Fp8Result& output) {
  store_rounded<Forward, Fp8Format::kE4M3>(kind, width, output, input);
}

void activation_backward(Activation kind, int64_t width, Buffer grad_output, Buffer input,
                         Buffer grad_input) {
  store<Backward>(kind, width, grad_input, grad_output, input);
}

void activation_backward(Activation kind, int64_t width, Buffer grad_output, Buffer input,
                         const Fp8Result& grad_input) {
  store_rounded<Backward, Fp8Format::kE5M2>(kind, width, grad_input, grad_output, input);
}

}  // namespace sluice::kernels::cuda
