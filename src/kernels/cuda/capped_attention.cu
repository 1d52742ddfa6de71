// FlashAttention's algorithm with a soft cap on the scores, which LibTorch's build of it leaves
// out.
//
// Each of the four results is a weighted sum of rows, and has a launch of its own. A block owns
// some rows of the result, which stay in registers, and streams the other side's rows past them.
// That makes the scores three times in backward. In return nothing is added with atomics, so the
// bits never vary, and a head of 256 fits in the registers.
#include "src/kernels/cuda/mma.cuh"

namespace sluice::kernels::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kOwned = 16 * kWarps;
constexpr int kStreamed = 32;

enum class Result : uint8_t { kOutput, kGradQueries, kGradKeys, kGradValues };

struct Arguments : CappedAttention {
  StridedHeads grad_output;
  float* log_sums;
  const float* row_sums;
  void* result;
};

// A segment's queries are the last of its keys.
struct Segment {
  int first_query;
  int first_key;
  int queries;
  int keys;
  int window;

  __device__ Segment(const Arguments& args, int index)
      : first_query(args.query_starts[index]),
        first_key(args.key_starts[index]),
        queries(args.query_starts[index + 1] - first_query),
        keys(args.key_starts[index + 1] - first_key),
        window(args.window > 0 ? args.window : keys) {}

  __device__ int last_key_of(int query) const { return query + keys - queries; }
  __device__ bool sees(int query, int key) const {
    return query < queries && key <= last_key_of(query) && key > last_key_of(query) - window;
  }
};

template <class T, int kWidth, Result kResult>
class Block {
 public:
  static constexpr bool kOwnsQueries =
      kResult == Result::kOutput || kResult == Result::kGradQueries;
  static constexpr bool kNeedsSlope =
      kResult == Result::kGradQueries || kResult == Result::kGradKeys;
  static constexpr int kSharedBytes = ((kNeedsSlope ? 2 : 1) * kOwned + 2 * kStreamed) * kWidth * 2;

  __device__ Block(const Arguments& args, uint4* shared)
      : args_(args),
        segment_(args, blockIdx.x / result_heads()),
        head_(blockIdx.x % result_heads()),
        first_(blockIdx.y * kOwned),
        streamed_{{shared}, {shared + kStreamed * kChunks}},
        owned_{{shared + 2 * kStreamed * kChunks}, {shared + (2 * kStreamed + kOwned) * kChunks}} {}

  __device__ void run() {
    if (first_ >= owned_rows()) return;
    const int group = args_.heads / args_.key_heads;
    if constexpr (kOwnsQueries) {
      load_queries(owned_, kOwned, first_, head_, kNeedsSlope);
      const int end = min(segment_.keys, segment_.last_key_of(first_ + kOwned));
      const int begin = max(0, segment_.last_key_of(first_) - segment_.window + 1);
      for (int first = begin; first < end; first += kStreamed) {
        load_keys(streamed_, kStreamed, first, head_ / group, true);
        add_streamed_rows(first, head_);
      }
    } else {
      load_keys(owned_, kOwned, first_, head_, kNeedsSlope);
      const int end = min(segment_.queries, first_ + kOwned + segment_.window - 1);
      for (int head = head_ * group; head < (head_ + 1) * group; ++head) {
        for (int first = first_; first < end; first += kStreamed) {
          load_queries(streamed_, kStreamed, first, head, true);
          add_streamed_rows(first, head);
        }
      }
    }
    store();
  }

 private:
  static constexpr int kChunks = Tile<kWidth>::kChunks;
  using Scores = WarpMatrix<kStreamed>;

  // Queries with the output's gradient, or keys with values.
  struct Side {
    Tile<kWidth> scoring;
    Tile<kWidth> weighted;
  };

  __device__ int result_heads() const { return kOwnsQueries ? args_.heads : args_.key_heads; }
  __device__ int owned_rows() const { return kOwnsQueries ? segment_.queries : segment_.keys; }
  __device__ int warps_first() const { return 16 * (threadIdx.x / kWarp); }
  __device__ int owned_row(int half) const { return first_ + warps_first() + Scores::row(half); }
  __device__ int64_t statistic_of(int query, int head) const {
    return int64_t{segment_.first_query + query} * args_.heads + head;
  }

  __device__ void load(Tile<kWidth> tile, int rows, StridedHeads from, int token, int head,
                       int real_rows) const {
    const T* start =
        static_cast<const T*>(from.data) + token * from.token_stride + head * args_.head_dim;
    tile.load(rows, start, from.token_stride, real_rows, args_.head_dim);
  }
  __device__ void load_queries(Side to, int rows, int first, int head, bool both) const {
    const int token = segment_.first_query + first;
    load(to.scoring, rows, args_.queries, token, head, segment_.queries - first);
    if (both) load(to.weighted, rows, args_.grad_output, token, head, segment_.queries - first);
  }
  __device__ void load_keys(Side to, int rows, int first, int head, bool both) const {
    const int token = segment_.first_key + first;
    load(to.scoring, rows, args_.keys, token, head, segment_.keys - first);
    if (both) load(to.weighted, rows, args_.values, token, head, segment_.keys - first);
  }

  __device__ void add_streamed_rows(int first, int query_head) {
    await_tiles();
    Scores weights = dot_products<T, kStreamed>(owned_.scoring, warps_first(), streamed_.scoring);
    if constexpr (kResult == Result::kOutput) {
      weigh_online(weights, first);
    } else {
      weigh_for_backward(weights, first, query_head);
    }
    add_weighted_rows<T>(sum_, weights, kNeedsSlope ? streamed_.scoring : streamed_.weighted);
    __syncthreads();  // before the next rows take these ones' place
  }

  __device__ void weigh_online(Scores& scores, int first_key) {
    const float to_unit = args_.scale / args_.cap;
    scores.for_each([&](float& score, int half, int column) {
      const bool is_seen = segment_.sees(owned_row(half), first_key + column);
      score = is_seen ? args_.cap * fast_tanh(score * to_unit) : -INFINITY;
    });
    softmax_.weigh(scores, sum_);
  }

  // The probabilities, or the gradient of the products of queries and keys.
  __device__ void weigh_for_backward(Scores& scores, int first, int query_head) const {
    Scores grads;  // of the probabilities
    if constexpr (kNeedsSlope) {
      grads = dot_products<T, kStreamed>(owned_.weighted, warps_first(), streamed_.weighted);
    }
    const float to_unit = args_.scale / args_.cap;
    int index = 0;
    scores.for_each([&](float& score, int half, int column) {
      const float grad = grads.at[index / 4][index % 4];
      ++index;
      const int query = kOwnsQueries ? owned_row(half) : first + column;
      const int key = kOwnsQueries ? first + column : owned_row(half);
      const int64_t at = statistic_of(min(query, segment_.queries - 1), query_head);
      const float bent = fast_tanh(score * to_unit);
      float weight = __expf(args_.cap * bent - args_.log_sums[at]);
      if (kNeedsSlope) weight *= (grad - args_.row_sums[at]) * (1 - bent * bent) * args_.scale;
      score = segment_.sees(query, key) ? weight : 0;
    });
  }

  __device__ void store() {
    const int first_token = kOwnsQueries ? segment_.first_query : segment_.first_key;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax_.total(half);
      const int row = owned_row(half);
      if (row >= owned_rows()) continue;
      float factor = 1;
      if constexpr (kResult == Result::kOutput) {
        factor = 1 / total;
        args_.log_sums[statistic_of(row, head_)] = softmax_.largest[half] + logf(total);
      }
      const int64_t start = (int64_t{first_token + row} * result_heads() + head_) * args_.head_dim;
      auto* pairs = static_cast<uint32_t*>(args_.result) + start / 2 + threadIdx.x % 4;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const float* values = &sum_.at[chunk][2 * half];
        if (8 * chunk < args_.head_dim)
          pairs[4 * chunk] = round_pair<T>(values[0] * factor, values[1] * factor);
      }
    }
  }

  const Arguments& args_;
  Segment segment_;
  int head_;   // of the result
  int first_;  // owned row
  Side streamed_;
  Side owned_;
  WarpMatrix<kWidth> sum_;
  OnlineSoftmax softmax_;
};

template <class B>
__global__ void __launch_bounds__(kWarps* kWarp)
    attention_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ uint4 shared[];
  B(args, shared).run();
}

template <class B>
void launch_blocks(const Arguments& args) {
  const int heads = B::kOwnsQueries ? args.heads : args.key_heads;
  const int rows = B::kOwnsQueries ? args.most_queries : args.most_keys;
  cudaFuncSetAttribute(attention_kernel<B>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       B::kSharedBytes);
  const dim3 grid(args.segments * heads, narrow<unsigned>(ceil_div(rows, kOwned)));
  attention_kernel<B><<<grid, kWarps * kWarp, B::kSharedBytes, current_stream()>>>(args);
  check_launch("attention");
}

template <Result kResult>
void compute(Arguments args, Buffer result) {
  args.result = result.data;
  const bool is_wide = args.head_dim > 128;
  if (args.dtype == DType::kBf16) {
    is_wide ? launch_blocks<Block<__nv_bfloat16, 256, kResult>>(args)
            : launch_blocks<Block<__nv_bfloat16, 128, kResult>>(args);
  } else {
    is_wide ? launch_blocks<Block<__half, 256, kResult>>(args)
            : launch_blocks<Block<__half, 128, kResult>>(args);
  }
}

}  // namespace

void attention_forward(const CappedAttention& attention, Buffer output, Buffer log_sums) {
  compute<Result::kOutput>({attention, {}, log_sums.as<float>()}, output);
}

void attention_backward(const CappedAttention& attention, Buffer grad_output, Buffer log_sums,
                        Buffer row_sums, Buffer grad_queries, Buffer grad_keys,
                        Buffer grad_values) {
  const StridedHeads grad{grad_output.data, int64_t{attention.heads} * attention.head_dim};
  const Arguments args{attention, grad, log_sums.as<float>(), row_sums.as<float>()};
  compute<Result::kGradQueries>(args, grad_queries);
  compute<Result::kGradKeys>(args, grad_keys);
  compute<Result::kGradValues>(args, grad_values);
}

}  // namespace sluice::kernels::cuda
