// A block takes a row and passes over it several times. Each thread returns to its own packs, so
// only the first pass goes to memory. Rounding to fp8 goes by tiles, and reads the rows once more.
#include "src/kernels/cuda/rounding.cuh"

namespace sluice::kernels::cuda {
namespace {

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
    return sum_block(sum) / static_cast<float>(packs * P::kSize);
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

// The block's row of input + residual. It is read back as rounded, so that recomputing from the sum
// gives the same bits.
template <class P>
__device__ const P* summed_row(int packs, const P* input, const P* residual, P* sum) {
  const int64_t first = int64_t{blockIdx.x} * packs;
  if (residual == nullptr) return input + first;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    P x = input[first + i];
    const P other = residual[first + i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) x.set(j, x[j] + other[j]);
    sum[first + i] = x;
  }
  return sum + first;
}

template <class P>
__global__ void forward_kernel(Norm<P> norm, const P* input, const P* residual, P* sum, P* output) {
  const P* row = summed_row(norm.packs, input, residual, sum);
  const float2 statistics = norm.statistics(row);
  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    output[int64_t{blockIdx.x} * norm.packs + i] = norm.apply(row[i], i, statistics);
  }
}

// Rounding works by tiles and not by rows, so for fp8 the statistics are a kernel of their own.
template <class P>
__global__ void statistics_kernel(Norm<P> norm, const P* input, const P* residual, P* sum,
                                  float2* statistics) {
  const float2 found = norm.statistics(summed_row(norm.packs, input, residual, sum));
  if (threadIdx.x == 0) statistics[blockIdx.x] = found;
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
__global__ void grad_input_kernel(Norm<P> norm, const P* grad_output, const P* input,
                                  const P* grad_residual, P* grad_input, float2* statistics) {
  const int64_t first = int64_t{blockIdx.x} * norm.packs;
  const auto [center, scale] = norm.statistics(input + first);
  if (threadIdx.x == 0) statistics[blockIdx.x] = {center, scale};

  // The gradient's components along the constant row and along the normalized row.
  float along_ones = 0;
  float along_row = 0;
  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    const P x = input[first + i];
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
  along_ones = norm.centered ? sum_block(along_ones) / width : 0;
  along_row = sum_block(along_row) / width;

  for (int i = threadIdx.x; i < norm.packs; i += blockDim.x) {
    const P x = input[first + i];
    const P dy = grad_output[first + i];
    const P weight = norm.weight[i];
    P dx = grad_residual != nullptr ? grad_residual[first + i] : P{};
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      const float normalized = (x[j] - center) * scale;
      const float gain = weight[j] + norm.offset;
      dx.set(j, dx[j] + scale * (dy[j] * gain - along_ones - normalized * along_row));
    }
    grad_input[first + i] = dx;
  }
}

// Block x sums every gridDim.x-th row. No atomics, so the result has the same bits every time.
template <class P>
__global__ void grad_weight_kernel(int packs, int64_t rows, const P* grad_output, const P* input,
                                   const float2* statistics, float* partials) {
  const int i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= packs) return;
  float sums[P::kSize] = {};
#pragma unroll 4
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const auto [center, scale] = statistics[row];
    const P x = input[row * packs + i];
    const P dy = grad_output[row * packs + i];
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) sums[j] += dy[j] * (x[j] - center) * scale;
  }
  float* partial = partials + (int64_t{blockIdx.x} * packs + i) * P::kSize;
#pragma unroll
  for (int j = 0; j < P::kSize; ++j) partial[j] = sums[j];
}

// Few threads a row leave room for many rows on a multiprocessor, which hides the reductions.
constexpr int kThreadsPerRow = 128;

}  // namespace

void norm_forward(const NormArgs& args, Buffer input, Buffer residual, Buffer sum, Buffer output) {
  const int64_t width = args.weight.elements;
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const Norm<P> norm(args);
    forward_kernel<<<narrow<unsigned>(input.elements / width),
                     threads_for(norm.packs, kThreadsPerRow), 0, current_stream()>>>(
        norm, input.as<P>(), residual.as<P>(), sum.as<P>(), output.as<P>());
  };
  with_pack(input.dtype, {width},
            {args.weight.data, args.bias.data, input.data, residual.data, sum.data, output.data},
            launch);
  check_launch("norm");
}

void norm_forward(const NormArgs& args, Buffer input, Buffer residual, Buffer sum,
                  Buffer statistics, const Fp8Result& output) {
  using P = rounding::Values;
  const Norm<P> norm(args);
  statistics_kernel<<<narrow<unsigned>(output.rows), threads_for(norm.packs, kThreadsPerRow), 0,
                      current_stream()>>>(norm, input.as<P>(), residual.as<P>(), sum.as<P>(),
                                          statistics.as<float2>());
  check_launch("norm");
  const Buffer rows = sum.empty() ? input : sum;
  rounding::launch<Fp8Format::kE4M3>(NormSource<P>{norm, rows.as<P>(), statistics.as<float2>()},
                                     output);
}

void norm_backward(const NormArgs& args, Buffer grad_output, Buffer input, Buffer grad_residual,
                   Buffer grad_input, Buffer statistics, Buffer partials) {
  const int64_t width = args.weight.elements;
  const int64_t rows = input.elements / width;
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const Norm<P> norm(args);
    const unsigned threads = threads_for(norm.packs, kThreadsPerRow);
    grad_input_kernel<<<narrow<unsigned>(rows), threads, 0, current_stream()>>>(
        norm, grad_output.as<P>(), input.as<P>(), grad_residual.as<P>(), grad_input.as<P>(),
        statistics.as<float2>());
    if (partials.empty()) return;
    const dim3 grid(partials.elements / width, ceil_div(norm.packs, threads));
    grad_weight_kernel<<<grid, threads, 0, current_stream()>>>(
        norm.packs, rows, grad_output.as<P>(), input.as<P>(), statistics.as<float2>(),
        partials.as<float>());
  };
  with_pack(input.dtype, {width},
            {args.weight.data, grad_output.data, input.data, grad_residual.data, grad_input.data},
            launch);
  check_launch("norm backward");
}

}  // namespace sluice::kernels::cuda
