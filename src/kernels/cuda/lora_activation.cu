// A block owns some columns, and keeps their rows of the adapters' matrices in shared memory. It
// takes its tokens a tile at a time: it loads them, replaces them by the results, and multiplies
// those with the thin matrices on both sides before it stores them. The other block on its
// multiprocessor hides the loads.
#include "src/kernels/cuda/curve.cuh"
#include "src/kernels/cuda/mma.cuh"

namespace sluice::kernels::cuda {
namespace {

using Patch = WarpMatrix<16>;

constexpr int kWarps = kBlock / kWarp;

enum Adapter : uint8_t { kGate, kUp, kDown, kAdapters };

struct Arguments : LoraActivation {
  Buffer input;
  Buffer grad_output;
  Buffer result;
  Buffer by_token;
  Buffer by_column;
};

template <class T, Activation kKind, int kRank, bool kBackward>
class Block {
  static constexpr int kColumns = LoraActivation::tile_columns(kRank);
  static constexpr int kRows = LoraActivation::tile_rows(kRank);
  static constexpr int kPatches = kColumns / kWarps / 16;  // side by side, that a warp owns
  // In backward the output's gradient and the down adapter join those of the gate and up.
  static constexpr int kTerms = kBackward ? kAdapters : kDown;
  // Shared memory holds a wide tile for each term, a narrow one for each, and then the matrices.
  static constexpr int kMatricesAt = kTerms * kRows * (kColumns + kRank) / 8;  // in chunks

 public:
  static constexpr int kSharedBytes = 16 * kMatricesAt + 2 * kAdapters * kColumns * kRank;

  __device__ Block(const Arguments& args, uint4* shared)
      : args_(args),
        shared_(shared),
        first_column_(blockIdx.x * kColumns),
        columns_(static_cast<int>(args.width) - first_column_) {}

  __device__ void run() {
#pragma unroll
    for (int i = 0; i < kAdapters; ++i) {
      matrix(i).load(kColumns, data<T>(args_.matrices) + (first_column_ * kAdapters + i) * kRank,
                     kAdapters * kRank, columns_, kRank);
    }
    for (int64_t token = blockIdx.y * kRows; token < args_.tokens; token += gridDim.y * kRows) {
      const int rows = static_cast<int>(args_.tokens - token);
      load(token, rows);
      await_tiles();
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
#pragma unroll
        for (int patch = 0; patch < kPatches; ++patch) activate(token, row, own_column(patch));
      }
      __syncthreads();
      store(token, rows);
      store_token_sums(token, rows);
      if constexpr (kBackward) add_column_sums();
      __syncthreads();  // the tiles have been read
    }
    if constexpr (kBackward) store_column_sums();
  }

 private:
  template <class Element>
  static __device__ Element* data(const Buffer& buffer) {
    return static_cast<Element*>(buffer.data);
  }
  static __device__ int warp() { return threadIdx.x / kWarp; }
  static __device__ int own_column(int patch) { return 16 * (warp() * kPatches + patch); }

  __device__ Tile<kColumns> wide(int i) const { return Tile<kColumns>{shared_}.from(i * kRows); }
  __device__ Tile<kRank> narrow(int i) const {
    return Tile<kRank>{wide(kTerms).chunks}.from(i * kRows);
  }
  __device__ Tile<kRank> matrix(int i) const {
    return Tile<kRank>{shared_ + kMatricesAt}.from(i * kColumns);
  }

  // The tile's corner in part i of rows that have `parts` side by side.
  __device__ T* corner(const Buffer& rows, int64_t token, int i, int parts) const {
    return data<T>(rows) + (token * parts + i) * args_.width + first_column_;
  }

  __device__ void load(int64_t token, int rows) const {
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      if (i == kDown) {
        wide(i).load(kRows, corner(args_.grad_output, token, 0, 1), args_.width, rows, columns_);
      } else {
        wide(i).load(kRows, corner(args_.input, token, i, 2), 2 * args_.width, rows, columns_);
      }
      narrow(i).load(kRows, data<T>(args_.narrow) + (token * kTerms + i) * kRank, kTerms * kRank,
                     rows, kRank);
    }
  }

  __device__ void store(int64_t token, int rows) const {
    constexpr int kParts = kBackward ? 2 : 1;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      wide(i).store(kRows, corner(args_.result, token, i, kParts), kParts * args_.width, rows,
                    columns_);
    }
  }

  __device__ Patch dropout_factors(int64_t token, int column) const {
    Patch factors;
    factors.for_each([](float& factor, int /*half*/, int /*column*/) { factor = 1; });
    if (args_.dropout == 0) return factors;
    const auto key_of = [&](int half) {
      const int64_t row = min(token + Patch::row(half), args_.tokens - 1);
      return args_.key.with(static_cast<uint64_t>(data<int64_t>(args_.token_ids)[row]));
    };
    const RandomKey keys[2] = {key_of(0), key_of(1)};
    const float scale = 1 / (1 - args_.dropout);
    factors.for_each([&](float& factor, int half, int offset) {
      factor = keys[half].uniform(first_column_ + column + offset) < args_.dropout ? 0 : scale;
    });
    return factors;
  }

  // The results take the first tiles, and the last gets what the down adapter reads.
  __device__ void activate(int64_t token, int row, int column) const {
    const auto term = [&](int i) {
      return dot_products<T, 16>(narrow(i), row, matrix(i).from(column));
    };
    const auto read = [&](int i) { return wide(i).from(row).template read<T>(column); };
    const auto write = [&](int i, const Patch& patch) {
      wide(i).from(row).template write<T>(column, patch);
    };
    const Patch kept = dropout_factors(token + row, column);
    Patch gate = read(kGate);
    Patch up = read(kUp);
    const Patch gate_term = term(kGate);
    const Patch up_term = term(kUp);
    const Patch grad = kBackward ? read(kDown) : Patch{};
    const Patch grad_term = kBackward ? term(kDown) : Patch{};
    Patch output;
    Patch seen;
#pragma unroll
    for (int i = 0; i < Patch::kHeld; ++i) {
      const Curve point = curve<kKind>(gate[i] + gate_term[i]);
      const float factor = up[i] + up_term[i];
      const float dy = grad[i] + kept[i] * grad_term[i];
      output[i] = point.value * factor;
      seen[i] = output[i] * kept[i];
      gate[i] = dy * point.slope * factor;
      up[i] = dy * point.value;
    }
    write(0, kBackward ? gate : output);
    if constexpr (kBackward) write(kUp, up);
    write(kTerms - 1, seen);
  }

  __device__ void store_token_sums(int64_t token, int rows) const {
    constexpr int kProducts = kBackward ? kAdapters : 1;  // the last ones
    for (int job = warp(); job < kProducts * kRows / 16; job += kWarps) {
      const int i = job % kProducts;
      const int row = job / kProducts * 16;
      const int64_t first = blockIdx.x * args_.tokens + token + row;
      store_sums(
          product<T>(wide(kTerms - kProducts + i).from(row), matrix(kAdapters - kProducts + i)),
          data<float>(args_.by_token) + (first * kProducts + i) * kRank, kProducts * kRank,
          rows - row);
    }
  }

  __device__ void add_column_sums() {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
#pragma unroll
      for (int i = 0; i < kTerms; ++i)
        add_transposed_product<T, kRows>(column_sums_[patch][i], wide(i), own_column(patch),
                                         narrow(i));
    }
  }

  __device__ void store_column_sums() const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int64_t first = blockIdx.y * args_.width + first_column_ + own_column(patch);
#pragma unroll
      for (int i = 0; i < kAdapters; ++i) {
        store_sums(column_sums_[patch][i],
                   data<float>(args_.by_column) + (first * kAdapters + i) * kRank,
                   kAdapters * kRank, columns_ - own_column(patch));
      }
    }
  }

  static __device__ void store_sums(const WarpMatrix<kRank>& sums, float* to, int stride,
                                    int real_rows) {
#pragma unroll
    for (int i = 0; i < sums.kHeld; i += 2) {
      const int row = sums.row(sums.half_of(i));
      if (row < real_rows)
        __stcg(reinterpret_cast<float2*>(to + row * stride + sums.column_of(i)),
               {sums[i], sums[i + 1]});
    }
  }

  const Arguments& args_;
  uint4* shared_;
  int first_column_;
  int columns_;  // from there to the end
  WarpMatrix<kRank> column_sums_[kPatches][kAdapters];
};

template <class B>
__global__ void __launch_bounds__(kBlock, 2)
    lora_activation_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ uint4 shared[];
  __builtin_assume(blockDim.x == kBlock && threadIdx.x < kBlock);  // the copies unroll
  B(args, shared).run();
}

template <class B>
void launch_blocks(const Arguments& args) {
  cudaFuncSetAttribute(lora_activation_kernel<B>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       B::kSharedBytes);
  const dim3 grid(narrow<unsigned>(args.column_parts()), narrow<unsigned>(args.token_parts()));
  lora_activation_kernel<B><<<grid, kBlock, B::kSharedBytes, current_stream()>>>(args);
  check_launch("LoRA's activation");
}

template <bool kBackward, class T, Activation kKind>
void launch_for_rank(const Arguments& args) {
  args.rank == 16 ? launch_blocks<Block<T, kKind, 16, kBackward>>(args)
                  : launch_blocks<Block<T, kKind, 32, kBackward>>(args);
}

template <bool kBackward, class T>
void launch_for_kind(const Arguments& args) {
  args.kind == Activation::kSwiGlu ? launch_for_rank<kBackward, T, Activation::kSwiGlu>(args)
                                   : launch_for_rank<kBackward, T, Activation::kGeGluTanh>(args);
}

template <bool kBackward>
void launch(const Arguments& args) {
  args.input.dtype == DType::kBf16 ? launch_for_kind<kBackward, __nv_bfloat16>(args)
                                   : launch_for_kind<kBackward, __half>(args);
}

}  // namespace

void activation_forward(const LoraActivation& activation, Buffer input, Buffer output,
                        Buffer by_token) {
  launch<false>({activation, input, {}, output, by_token, {}});
}

void activation_backward(const LoraActivation& activation, Buffer grad_output, Buffer input,
                         Buffer grad_input, Buffer by_token, Buffer by_column) {
  launch<true>({activation, input, grad_output, grad_input, by_token, by_column});
}

}  // namespace sluice::kernels::cuda
