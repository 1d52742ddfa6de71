// Decoding's attention, which is bound by reading the cache.
//
// A block is one warp. It takes some pages of one sequence and one key head, and all the query
// heads that share that, so each key is read once. A second kernel merges the splits of a sequence.
// The grids depend on no sequence's length, so a CUDA graph can replay both.
#include "src/kernels/cuda/mma.cuh"

namespace sluice::kernels::cuda {
namespace {

constexpr int kHeadsAtOnce = 16;

__host__ __device__ int blocks_per_key_head(const PagedAttention& args) {
  return static_cast<int>(ceil_div(args.heads / args.key_heads, kHeadsAtOnce));
}

int64_t most_pages_seen(const PagedAttention& args) {
  const int64_t in_window = ceil_div(args.window, kPageTokens) + 1;
  return args.window > 0 ? std::min<int64_t>(args.table_width, in_window) : args.table_width;
}

// Few enough that the blocks fill a GPU. No more than a warp has threads, which each look one up.
int pages_per_split(const PagedAttention& args) {
  constexpr int64_t kBlocks = 2048;
  const int64_t unsplit = int64_t{args.sequences} * args.key_heads * blocks_per_key_head(args);
  return narrow<int>(
      std::clamp<int64_t>(ceil_div(most_pages_seen(args), ceil_div(kBlocks, unsplit)), 2, kWarp));
}

// The keys that a sequence's query sees.
struct Reach {
  int first;
  int end;

  __device__ Reach(const PagedAttention& args, int sequence) : end(args.positions[sequence] + 1) {
    first = args.window > 0 ? max(0, end - args.window) : 0;
  }
  __device__ int first_page() const { return first / kPageTokens; }
  __device__ int pages() const { return (end - 1) / kPageTokens + 1 - first_page(); }
};

struct Splits {
  int pages;  // in each
  int most;
  float* data;

  // A split's weighted sum of values, then its largest score, and the total of its weights.
  __device__ float* of(const PagedAttention& args, int sequence, int head, int split) const {
    return data + ((int64_t{sequence} * args.heads + head) * most + split) * (args.head_dim + 2);
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kWarp)
    split_kernel(const __grid_constant__ PagedAttention args, Splits splits) {
  constexpr int kStages = kWidth == 64 ? 3 : 2;  // pages on their way at once
  __shared__ uint4 shared[1 + 2 * kStages][kPageTokens * Tile<kWidth>::kChunks];
  static_assert(kHeadsAtOnce == kPageTokens);
  const Tile<kWidth> queries{shared[2 * kStages]};
  const auto keys = [&](int page) { return Tile<kWidth>{shared[page % kStages]}; };
  const auto values = [&](int page) { return Tile<kWidth>{shared[kStages + page % kStages]}; };

  const int sequence = blockIdx.z;
  const Reach reach(args, sequence);
  const int skipped = blockIdx.y * splits.pages;
  const int first_page = reach.first_page() + skipped;
  const int pages = min(splits.pages, reach.pages() - skipped);
  if (pages <= 0) return;
  const int lane = threadIdx.x;
  const int own_page =
      lane < pages ? args.table[int64_t{sequence} * args.table_width + first_page + lane] : 0;

  const int group = args.heads / args.key_heads;
  const int key_head = blockIdx.x / blocks_per_key_head(args);
  const int first_head = key_head * group + blockIdx.x % blocks_per_key_head(args) * kHeadsAtOnce;
  const int heads = min(kHeadsAtOnce, (key_head + 1) * group - first_head);
  const auto start = [&](StridedHeads of, int64_t token, int head) {
    return static_cast<const T*>(of.data) + token * of.token_stride + head * args.head_dim;
  };
  const auto fetch = [&](int page) {
    if (page < pages) {
      const int64_t token = int64_t{__shfl_sync(~0U, own_page, page)} * kPageTokens;
      const int real = reach.end - (first_page + page) * kPageTokens;
      keys(page).load(kPageTokens, start(args.keys, token, key_head), args.keys.token_stride, real,
                      args.head_dim);
      values(page).load(kPageTokens, start(args.values, token, key_head), args.values.token_stride,
                        real, args.head_dim);
    }
    asm volatile("cp.async.commit_group;");
  };

  queries.load(kHeadsAtOnce, start(args.queries, sequence, first_head), args.head_dim, heads,
               args.head_dim);
  for (int page = 0; page < kStages - 1; ++page) fetch(page);
  WarpMatrix<kWidth> sum;
  OnlineSoftmax softmax;
  for (int page = 0; page < pages; ++page) {
    fetch(page + kStages - 1);
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
    __syncwarp();
    auto scores = dot_products<T, kPageTokens>(queries, 0, keys(page));
    scores.for_each([&](float& score, int /*half*/, int column) {
      const int key = (first_page + page) * kPageTokens + column;
      score *= args.scale;
      if (args.cap > 0) score = args.cap * fast_tanh(score / args.cap);
      if (key < reach.first || key >= reach.end) score = -INFINITY;
    });
    softmax.weigh(scores, sum);
    add_weighted_rows<T>(sum, scores, values(page));
    __syncwarp();  // before another page takes this one's place
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    if (sum.row(half) >= heads) continue;
    float* result = splits.of(args, sequence, first_head + sum.row(half), blockIdx.y);
    sum.for_each([&](float value, int of_half, int column) {
      if (of_half == half && column < args.head_dim) result[column] = value;
    });
    result[args.head_dim] = softmax.largest[half];
    result[args.head_dim + 1] = total;
  }
}

// The threads along a block's x take the channels of a sequence's head.
template <class T>
__global__ void merge_kernel(const __grid_constant__ PagedAttention args, Splits splits, T* output,
                             float* log_sums) {
  const int head = blockIdx.x * blockDim.y + threadIdx.y;
  if (head >= args.heads) return;
  const int count = (Reach(args, blockIdx.y).pages() + splits.pages - 1) / splits.pages;
  float largest = -FLT_MAX;
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < count; ++split) {
    const float* __restrict__ part = splits.of(args, blockIdx.y, head, split);
    const float earlier = largest;
    largest = fmaxf(largest, part[args.head_dim]);
    const float shrink = __expf(earlier - largest);
    const float weight = __expf(part[args.head_dim] - largest);
    total = total * shrink + part[args.head_dim + 1] * weight;
    sum = sum * shrink + part[threadIdx.x] * weight;
  }
  const int64_t row = int64_t{blockIdx.y} * args.heads + head;
  output[row * args.head_dim + threadIdx.x] = static_cast<T>(sum / total);
  if (threadIdx.x == 0) log_sums[row] = largest + logf(total);
}

template <class T>
void attend(const PagedAttention& args, Splits splits, Buffer output, Buffer log_sums) {
  const auto split = args.head_dim <= 64    ? split_kernel<T, 64>
                     : args.head_dim <= 128 ? split_kernel<T, 128>
                                            : split_kernel<T, 256>;
  cudaFuncSetAttribute(split, cudaFuncAttributePreferredSharedMemoryCarveout,
                       cudaSharedmemCarveoutMaxShared);
  const dim3 grid(args.key_heads * blocks_per_key_head(args), splits.most, args.sequences);
  split<<<grid, kWarp, 0, current_stream()>>>(args, splits);
  const dim3 block(args.head_dim, kBlock / args.head_dim);
  merge_kernel<<<dim3(narrow<unsigned>(ceil_div(args.heads, block.y)), args.sequences), block, 0,
                 current_stream()>>>(args, splits, output.as<T>(), log_sums.as<float>());
}

// A block takes a token's keys, or its values.
template <class P>
__global__ void store_kernel(P* cache, int64_t half, int packs, StridedHeads keys,
                             StridedHeads values, const int32_t* places) {
  const StridedHeads from = blockIdx.y == 0 ? keys : values;
  const P* row = static_cast<const P*>(from.data) + blockIdx.x * (from.token_stride / P::kSize);
  P* to = cache + blockIdx.y * half + int64_t{places[blockIdx.x]} * packs;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) to[i] = row[i];
}

}  // namespace

int64_t count_splits(const PagedAttention& attention) {
  return ceil_div(most_pages_seen(attention), pages_per_split(attention));
}

void attention_forward(const PagedAttention& attention, Buffer partials, Buffer output,
                       Buffer log_sums) {
  const Splits splits{pages_per_split(attention), narrow<int>(count_splits(attention)),
                      partials.as<float>()};
  attention.dtype == DType::kBf16 ? attend<__nv_bfloat16>(attention, splits, output, log_sums)
                                  : attend<__half>(attention, splits, output, log_sums);
  check_launch("attention to a cache");
}

void store_in_cache(Buffer cache, int64_t width, StridedHeads keys, StridedHeads values,
                    Buffer places) {
  const auto launch = [&](auto pack) {
    using P = decltype(pack);
    const int packs = narrow<int>(width / P::kSize);
    store_kernel<<<dim3(narrow<unsigned>(places.elements), 2), threads_for(packs), 0,
                   current_stream()>>>(cache.as<P>(), cache.elements / 2 / P::kSize, packs, keys,
                                       values, places.as<int32_t>());
  };
  with_pack(cache.dtype, {width, keys.token_stride, values.token_stride},
            {cache.data, keys.data, values.data}, launch);
  check_launch("storing keys and values");
}

}  // namespace sluice::kernels::cuda
