// The threads along a block's x take a row, and pass over it several times. Each returns to its own
// packs, so only the first pass goes to memory. Rows as narrow as a head share a block, along its
// y. Rounding to fp8 goes by tiles, and reads the rows once more.
#include "src/kernels/cuda/rounding.cuh"

namespace sluice::kernels::cuda {
namespace {

// Few threads a row leave room for many rows on a multiprocessor, which hides the reductions.
constexpr int kThreads = 128;

dim3 block_for(int packs) {
  if (packs > kWarp) return threads_for(packs, kThreads);
  unsigned threads = 1;
  while (threads < packs) threads *= 2;
  return {threads, kThreads / threads};
}

unsigned grid_for(int64_t rows, dim3 block) { return narrow<unsigned>(ceil_div(rows, block.y)); }

// Threads beyond the last row do that one again, since their warps need them for the sums.
__device__ unsigned own_row(unsigned rows) {
  return min(blockIdx.x * blockDim.y + threadIdx.y, rows - 1);
}

__device__ float sum_row(float value) {
  if (blockDim.x > kWarp) return sum_block(value);
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// Rows that come in tokens of `heads`, with gaps between those.
template <class P>
struct Rows {
  P* data;
  int64_t token_stride;
  unsigned count;
  unsigned heads;
  int packs;

  Rows(StridedHeads of, int64_t rows, int64_t per_token, int width)
      : data(static_cast<P*>(of.data)),
        token_stride(of.token_stride / P::kSize),
        count(narrow<unsigned>(rows)),
        heads(narrow<unsigned>(per_token)),
        packs(width) {}

  __device__ P* operator[](unsigned row) const {
    return data + row / heads * token_stride + row % heads * packs;
  }
};

template <class P>
struct Norm {
  bool centered;
  float offset;  // of the gain from the weight
  float eps;
  int packs;  // a row
  const P* weight;
  const P* bias;

  explicit Norm(const NormArgs& args)
      : centered(args.kind == NormKind::kLayer),
        offset(args.kind == NormKind::kOffsetRms ? 1 : 0),
        eps(args.eps),
        packs(narrow<int>(args.weight.elements / P::kSize)),
        weight(args.weight.as<P>()),
        bias(args.bias.as<P>()) {}

  // The mean, over the row, of `term(element)`.
  template <class Term>
  __device__ float mean_of(const P* row, Term term) const {
    float sum = 0;
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      const P x = row[i];
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) sum += term(x[j]);
    }
    return sum_row(sum) / static_cast<float>(packs * P::kSize);
  }

  // The row's center, and the reciprocal of its spread.
  __device__ float2 statistics(const P* row) const {
    const float center = centered ? mean_of(row, [](float x) { return x; }) : 0;
    const float variance = mean_of(row, [=](float x) { return (x - center) * (x - center); });
    return {center, rsqrtf(variance + eps)};
  }

  // Pack i of the output, from pack i of a row with these statistics.
  __device__ P apply(P x, int i, float2 statistics) const {
    const auto [center, scale] = statistics;
    const P stored = weight[i];
    const P shift = bias != nullptr ? bias[i] : P{};
#pragma unroll
    for (int j = 0; j < P::kSize; ++j)
      x.set(j, (x[j] - center) * scale * (stored[j] + offset) + shift[j]);
    return x;
  }
};

// A row of input + residual. It is read back as rounded, so that recomputing from the sum gives the
// same bits.
template <class P>
__device__ const P* summed_row(unsigned row, Rows<P> input, const P* residual, P* sum) {
  const int64_t first = int64_t{row} * input.packs;
  const P* own = input[row];
  if (residual == nullptr) return own;
  for (int i = threadIdx.x; i < input.packs; i += blockDim.x) {
    P x = own[i];
    const P other = residual[first + i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) x.set(j, x[j] + other[j]);
    sum[first + i] = x;
  }
  return sum + first;
}

template <class P>
__global__ void forward_kernel(Norm<P> norm, Rows<P> input, const P* residual, P* sum, P* output) {
  const unsigned row = own_row(input.count);
  const P* values = summed_row(row, input, residual, sum);
  const float2 statistics = norm.statistics(values);
  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    output[int64_t{row} * norm.packs + i] = norm.apply(values[i], i, statistics);
  }
}

// Rounding works by tiles and not by rows, so for fp8 the statistics are a kernel of their own.
template <class P>
__global__ void statistics_kernel(Norm<P> norm, Rows<P> input, const P* residual, P* sum,
                                  float2* statistics) {
  const unsigned row = own_row(input.count);
  const float2 found = norm.statistics(summed_row(row, input, residual, sum));
  if (threadIdx.x == 0) statistics[row] = found;
}

template <class P>
struct NormSource : Norm<P> {
  static constexpr int kParts = 1;
  const P* rows;
  const float2* of_rows;

  __device__ Pack<P, kParts> operator()(int64_t row, int i) const {
    return {{this->apply(rows[row * this->packs + i], i, of_rows[row])}};
  }
};

template <class P>
__global__ void grad_input_kernel(Norm<P> norm, const P* grad_output, Rows<P> inputs,
                                  const P* grad_residual, Rows<P> grad_inputs, float2* statistics) {
  const unsigned row = own_row(inputs.count);
  const int64_t first = int64_t{row} * norm.packs;
  const P* input = inputs[row];
  P* grad_input = grad_inputs[row];
  const auto [center, scale] = norm.statistics(input);
  if (threadIdx.x == 0) statistics[row] = {center, scale};

  // The gradient's components along the constant row and along the normalized row.
  float along_ones = 0;
  float along_row = 0;
  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    const P x = input[i];
    const P dy = grad_output[first + i];
    const P weight = norm.weight[i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const float gain = weight[j] + norm.offset;
      along_ones += dy[j] * gain;
      along_row += dy[j] * gain * (x[j] - center) * scale;
    }
  }
  const auto width = static_cast<float>(norm.packs * P::kSize);
  along_ones = norm.centered ? sum_row(along_ones) / width : 0;
  along_row = sum_row(along_row) / width;

  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    const P x = input[i];
    const P dy = grad_output[first + i];
    const P weight = norm.weight[i];
    P dx = grad_residual != nullptr ? grad_residual[first + i] : P{};
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const float normalized = (x[j] - center) * scale;
      const float gain = weight[j] + norm.offset;
      dx.set(j, dx[j] + scale * (dy[j] * gain - along_ones - normalized * along_row));
    }
    grad_input[i] = dx;
  }
}

// Partial sum n has every `count`-th row from n on. No atomics, so the result has the same bits
// every time.
template <class P>
__global__ void grad_weight_kernel(const P* grad_output, Rows<P> input, const float2* statistics,
                                   unsigned count, float* partials) {
  const unsigned own = blockIdx.x * blockDim.y + threadIdx.y;
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (own >= count || i >= input.packs) return;
  float sums[P::kSize] = {};
#pragma unroll 4
  for (unsigned row = own; row < input.count; row += count) {
    const auto [center, scale] = statistics[row];
    const P x = input[row][i];
    const P dy = grad_output[int64_t{row} * input.packs + i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) sums[j] += dy[j] * (x[j] - center) * scale;
  }
  float* partial = partials + (int64_t{own} * input.packs + i) * P::kSize;
#pragma unroll
  for (int j = 0; j < P::kSize; ++j) partial[j] = sums[j];
}

}  // namespace

void norm_forward(const NormArgs& args, int64_t heads, StridedHeads input, Buffer residual,
                  Buffer sum, Buffer output) {
  const int64_t width = args.weight.elements;
  const int64_t rows = output.elements / width;
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const Norm<P> norm(args);
    const dim3 block = block_for(norm.packs);
    forward_kernel<<<grid_for(rows, block), block, 0, current_stream()>>>(
        norm, Rows<P>(input, rows, heads, norm.packs), residual.as<P>(), sum.as<P>(),
        output.as<P>());
  };
  with_pack(output.dtype, {width, input.token_stride},
            {args.weight.data, args.bias.data, input.data, residual.data, sum.data, output.data},
            launch);
  check_launch("norm");
}

void norm_forward(const NormArgs& args, Buffer input, Buffer residual, Buffer sum,
                  Buffer statistics, const Fp8Result& output) {
  using P = rounding::Values;
  const Norm<P> norm(args);
  const dim3 block = block_for(norm.packs);
  statistics_kernel<<<grid_for(output.rows, block), block, 0, current_stream()>>>(
      norm, Rows<P>({input.data, args.weight.elements}, output.rows, 1, norm.packs),
      residual.as<P>(), sum.as<P>(), statistics.as<float2>());
  check_launch("norm");
  const Buffer rows = sum.empty() ? input : sum;
  rounding::launch<Fp8Format::kE4M3>(NormSource<P>{norm, rows.as<P>(), statistics.as<float2>()},
                                     output);
}

void norm_backward(const NormArgs& args, int64_t heads, Buffer grad_output, StridedHeads input,
                   Buffer grad_residual, StridedHeads grad_input, Buffer statistics,
                   Buffer partials) {
  const int64_t width = args.weight.elements;
  const int64_t rows = grad_output.elements / width;
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const Norm<P> norm(args);
    const Rows<P> inputs(input, rows, heads, norm.packs);
    const dim3 block = block_for(norm.packs);
    grad_input_kernel<<<grid_for(rows, block), block, 0, current_stream()>>>(
        norm, grad_output.as<P>(), inputs, grad_residual.as<P>(),
        Rows<P>(grad_input, rows, heads, norm.packs), statistics.as<float2>());
    if (partials.empty()) return;
    const auto count = narrow<unsigned>(partials.elements / width);
    const dim3 grid(grid_for(count, block), narrow<unsigned>(ceil_div(norm.packs, block.x)));
    grad_weight_kernel<<<grid, block, 0, current_stream()>>>(
        grad_output.as<P>(), inputs, statistics.as<float2>(), count, partials.as<float>());
  };
  with_pack(grad_output.dtype, {width, input.token_stride, grad_input.token_stride},
            {args.weight.data, grad_output.data, input.data, grad_residual.data, grad_input.data},
            launch);
  check_launch("norm backward");
}

}  // namespace sluice::kernels::cuda
