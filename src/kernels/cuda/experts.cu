// Between tokens and the experts' rows, and the experts' activation. A block takes a token or a
// row.
#include "src/kernels/cuda/pack.cuh"

namespace sluice::kernels::cuda {
namespace {

template <class P>
__global__ void permute_kernel(int packs, int chosen, const int32_t* row_of_choice, const P* tokens,
                               P* rows) {
  const int32_t* own_rows = row_of_choice + int64_t{blockIdx.x} * chosen;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    const P values = tokens[int64_t{blockIdx.x} * packs + i];
    for (int choice = 0; choice < chosen; ++choice)
      rows[int64_t{own_rows[choice]} * packs + i] = values;
  }
}

template <class P>
__global__ void combine_kernel(int packs, int chosen, const int32_t* row_of_choice,
                               const P* __restrict__ rows, P* tokens) {
  const int32_t* own_rows = row_of_choice + int64_t{blockIdx.x} * chosen;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    float sums[P::kSize] = {};
#pragma unroll 4
    for (int choice = 0; choice < chosen; ++choice) {
      const P values = rows[int64_t{own_rows[choice]} * packs + i];
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) sums[j] += values[j];
    }
    P result;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) result.set(j, sums[j]);
    tokens[int64_t{blockIdx.x} * packs + i] = result;
  }
}

// An activation's value, and its slopes by the gate and by the other input.
struct GatePoint {
  float value;
  float by_gate;
  float by_up;
};

// A pack of outputs comes from two packs of inputs.
template <Gating kKind, class P>
struct GateRows {
  static constexpr bool kClamps = kKind == Gating::kClamped;
  static constexpr int kInputs = 2 * P::kSize;

  // Where in a row one of those two lies, and where in the two an output's inputs do.
  __device__ int pack_of(int i, int which) const {
    return kClamps ? 2 * i + which : i + which * packs;
  }
  __device__ static int gate_of(int j) { return kClamps ? 2 * j : j; }
  __device__ static int up_of(int j) { return kClamps ? 2 * j + 1 : P::kSize + j; }

  __device__ Pack<float, kInputs> inputs(int choice, int i) const {
    Pack<float, kInputs> both;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const P own = input[int64_t{blockIdx.x} * 2 * packs + pack_of(i, which)];
      const P added = bias != nullptr ? bias[experts[choice] * 2 * packs + pack_of(i, which)] : P{};
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) both[which * P::kSize + j] = own[j] + added[j];
    }
    return both;
  }

  // The comparisons let NaN through.
  __device__ static GatePoint at(float raw_gate, float raw_up) {
    const float slope = kClamps ? kClampedSlope : 1;
    const bool gate_is_cut = kClamps && raw_gate > kClampedLimit;
    const bool up_is_cut = kClamps && fabsf(raw_up) > kClampedLimit;
    const float gate = gate_is_cut ? kClampedLimit : raw_gate;
    const float up = (up_is_cut ? copysignf(kClampedLimit, raw_up) : raw_up) + (kClamps ? 1 : 0);
    const float sigmoid = __fdividef(1, 1 + __expf(-slope * gate));
    return {gate * sigmoid * up,
            gate_is_cut ? 0 : sigmoid * (1 + slope * gate * (1 - sigmoid)) * up,
            up_is_cut ? 0 : gate * sigmoid};
  }

  int packs;  // of a row of outputs
  const P* input;
  const P* bias;
  const int32_t* experts;
  const float* weights;
  const int32_t* choice_of_row;
};

template <class Rows, class P>
__global__ void gate_forward_kernel(Rows rows, P* output) {
  const int choice = rows.choice_of_row[blockIdx.x];
  const float weight = rows.weights[choice];
  for (int i = threadIdx.x; i < rows.packs; i += blockDim.x) {
    const auto both = rows.inputs(choice, i);
    P result;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      result.set(j, Rows::at(both[Rows::gate_of(j)], both[Rows::up_of(j)]).value * weight);
    }
    output[int64_t{blockIdx.x} * rows.packs + i] = result;
  }
}

template <class Rows, class P>
__global__ void gate_backward_kernel(Rows rows, const P* grad_output, P* grad_input,
                                     float* grad_weights) {
  const int choice = rows.choice_of_row[blockIdx.x];
  const float weight = rows.weights[choice];
  float grad_weight = 0;
  for (int i = threadIdx.x; i < rows.packs; i += blockDim.x) {
    const auto both = rows.inputs(choice, i);
    const P dy = grad_output[int64_t{blockIdx.x} * rows.packs + i];
    P grads[2];
    const auto set = [&](int at, float value) { grads[at / P::kSize].set(at % P::kSize, value); };
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const GatePoint point = Rows::at(both[Rows::gate_of(j)], both[Rows::up_of(j)]);
      grad_weight += dy[j] * point.value;
      set(Rows::gate_of(j), dy[j] * weight * point.by_gate);
      set(Rows::up_of(j), dy[j] * weight * point.by_up);
    }
    P* row = grad_input + int64_t{blockIdx.x} * 2 * rows.packs;
    row[rows.pack_of(i, 0)] = grads[0];
    row[rows.pack_of(i, 1)] = grads[1];
  }
  grad_weight = sum_block(grad_weight);
  if (threadIdx.x == 0) grad_weights[choice] = grad_weight;
}

// Calls `launch(GateRows, a pack, blocks, threads)`.
template <class Launch>
void with_rows(const GateArgs& gate, Buffer input, Buffer other, Buffer result, Launch launch) {
  with_pack(input.dtype, {gate.width}, {input.data, gate.bias.data, other.data, result.data},
            [&](auto pack) {
              using P = decltype(pack);
              const int packs = narrow<int>(gate.width / P::kSize);
              const auto launch_for = [&](auto rows) {
                rows = {packs,
                        input.as<P>(),
                        gate.bias.as<P>(),
                        gate.experts.as<int32_t>(),
                        gate.weights.as<float>(),
                        gate.choice_of_row.as<int32_t>()};
                launch(rows, pack, narrow<unsigned>(gate.choice_of_row.elements),
                       threads_for(packs, 512));
              };
              if (gate.kind == Gating::kSwiGlu) launch_for(GateRows<Gating::kSwiGlu, P>{});
              if (gate.kind == Gating::kClamped) launch_for(GateRows<Gating::kClamped, P>{});
            });
}

// Calls `launch(a pack, packs in a row, choices of a token, blocks, threads)`.
template <class Launch>
void with_tokens(int64_t width, Buffer tokens, Buffer rows, Launch launch) {
  with_pack(tokens.dtype, {width}, {tokens.data, rows.data}, [&](auto pack) {
    const int packs = narrow<int>(width / pack.kSize);
    launch(pack, packs, narrow<int>(rows.elements / tokens.elements),
           narrow<unsigned>(tokens.elements / width), threads_for(packs, 512));
  });
}

}  // namespace

void permute(int64_t width, Buffer row_of_choice, Buffer tokens, Buffer rows) {
  with_tokens(width, tokens, rows,
              [&](auto pack, int packs, int chosen, auto blocks, auto threads) {
                using P = decltype(pack);
                permute_kernel<P><<<blocks, threads, 0, current_stream()>>>(
                    packs, chosen, row_of_choice.as<int32_t>(), tokens.as<P>(), rows.as<P>());
              });
  check_launch("permute");
}

void combine(int64_t width, Buffer row_of_choice, Buffer rows, Buffer tokens) {
  with_tokens(width, tokens, rows,
              [&](auto pack, int packs, int chosen, auto blocks, auto threads) {
                using P = decltype(pack);
                combine_kernel<P><<<blocks, threads, 0, current_stream()>>>(
                    packs, chosen, row_of_choice.as<int32_t>(), rows.as<P>(), tokens.as<P>());
              });
  check_launch("combine");
}

void gate_forward(const GateArgs& gate, Buffer input, Buffer output) {
  with_rows(gate, input, {}, output, [&](auto rows, auto pack, auto blocks, auto threads) {
    gate_forward_kernel<<<blocks, threads, 0, current_stream()>>>(rows,
                                                                  output.as<decltype(pack)>());
  });
  check_launch("the experts' activation");
}

void gate_backward(const GateArgs& gate, Buffer grad_output, Buffer input, Buffer grad_input,
                   Buffer grad_weights) {
  with_rows(gate, input, grad_output, grad_input,
            [&](auto rows, auto pack, auto blocks, auto threads) {
              using P = decltype(pack);
              gate_backward_kernel<<<blocks, threads, 0, current_stream()>>>(
                  rows, grad_output.as<const P>(), grad_input.as<P>(), grad_weights.as<float>());
            });
  check_launch("the experts' activation backward");
}

}  // namespace sluice::kernels::cuda
