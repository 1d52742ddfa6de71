// Launchers of the CUDA kernels. They take plain buffers, so nvcc never compiles LibTorch, and run
// on LibTorch's current stream. Activations are fp32, bf16 or fp16; the arithmetic is always fp32.
// The headers one folder up say what each operator computes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "sluice/core/buffer.h"
#include "sluice/core/random.h"
#include "src/formats/packing.h"
#include "src/kernels/kinds.h"

struct CUstream_st;

namespace sluice::kernels::cuda {

// Calls are guarded with `if constexpr (kBuilt)`, so a build without CUDA needs no definitions.
#ifdef SLUICE_WITH_CUDA
inline constexpr bool kBuilt = true;
#else
inline constexpr bool kBuilt = false;
#endif

CUstream_st* current_stream();

// [tokens, heads, head_dim] with a gap between tokens.
struct StridedHeads {
  void* data;
  int64_t token_stride;
};

struct NormArgs {
  NormKind kind;
  float eps;
  Buffer weight;  // its length is the width of a row
  Buffer bias;    // may be empty
};

// Each token has `heads` rows. `residual` and `sum` are both given or both empty.
void norm_forward(const NormArgs& norm, int64_t heads, StridedHeads input, Buffer residual,
                  Buffer sum, Buffer output);
// `statistics` is scratch for two fp32 a row. `partials` gets fp32 rows that add up to the weight's
// gradient; their number is the caller's choice, and may be 0. `grad_residual` may be empty.
void norm_backward(const NormArgs& norm, int64_t heads, Buffer grad_output, StridedHeads input,
                   Buffer grad_residual, StridedHeads grad_input, Buffer statistics,
                   Buffer partials);

struct RopeShape {
  DType dtype;
  int64_t heads;
  int64_t head_dim;
  int64_t pairs;  // that are turned, at the start of each head
};
void rope(const RopeShape& shape, StridedHeads to, StridedHeads from, Buffer table,
          Buffer positions, bool inverse);

// Causal attention whose scores are soft-capped, on 16-bit heads of a multiple of 8, up to 256.
struct CappedAttention {
  DType dtype;
  int heads;
  int key_heads;
  int head_dim;
  int segments;
  int most_queries;  // of a segment
  int most_keys;
  int window;  // 0 for none
  float scale;
  float cap;
  const int32_t* query_starts;  // of each segment, and then their end
  const int32_t* key_starts;
  StridedHeads queries;
  StridedHeads keys;
  StridedHeads values;
};
// `log_sums` and `row_sums` are fp32 [tokens, heads]. The latter are of output * grad_output.
void attention_forward(const CappedAttention& attention, Buffer output, Buffer log_sums);
void attention_backward(const CappedAttention& attention, Buffer grad_output, Buffer log_sums,
                        Buffer row_sums, Buffer grad_queries, Buffer grad_keys, Buffer grad_values);

// One query for each sequence, on the same kinds of head. Keys and values are a cache's.
struct PagedAttention {
  DType dtype;
  int sequences;
  int heads;
  int key_heads;
  int head_dim;
  int window;  // 0 for none
  float scale;
  float cap;  // 0 for none
  const int32_t* positions;
  const int32_t* table;
  int table_width;
  StridedHeads queries;
  StridedHeads keys;
  StridedHeads values;
};
// Into how many parts a sequence's keys are split at most. `partials` is fp32 scratch for
// head_dim + 2 numbers for each part of each sequence's heads.
int64_t count_splits(const PagedAttention& attention);
void attention_forward(const PagedAttention& attention, Buffer partials, Buffer output,
                       Buffer log_sums);
// `cache` is [2, tokens, width]. `places` is int32.
void store_in_cache(Buffer cache, int64_t width, StridedHeads keys, StridedHeads values,
                    Buffer places);

// `width` is that of the output.
void activation_forward(Activation kind, int64_t width, Buffer input, Buffer output);
void activation_backward(Activation kind, int64_t width, Buffer grad_output, Buffer input,
                         Buffer grad_input);

// A gated activation between LoRA's adapters, on 16-bit rows whose width is a multiple of 8.
struct LoraActivation {
  static constexpr int padded(int64_t rank) { return rank <= 16 ? 16 : 32; }
  // A block's tile. A thread's registers hold as many sums at either rank.
  static constexpr int tile_columns(int rank) { return 4096 / rank; }
  static constexpr int tile_rows(int rank) { return 2 * rank; }
  // Three waves on an H100. More would even out its load, but leave more parts to add up.
  static constexpr int64_t kBlocks = 3 * 2 * 132;

  Activation kind = Activation::kSwiGlu;
  int64_t tokens = 0;
  int64_t width = 0;  // of the output
  int rank = 0;       // padded
  Buffer narrow;
  Buffer matrices;
  float dropout = 0;
  RandomKey key;
  Buffer token_ids;

  // A block sums only over its own columns and tokens, so the products come in so many fp32 parts.
  int64_t column_parts() const { return ceil_div(width, tile_columns(rank)); }
  int64_t token_parts() const {
    return std::clamp<int64_t>(kBlocks / column_parts(), 1, ceil_div(tokens, tile_rows(rank)));
  }
};
void activation_forward(const LoraActivation& activation, Buffer input, Buffer output,
                        Buffer by_token);
void activation_backward(const LoraActivation& activation, Buffer grad_output, Buffer input,
                         Buffer grad_input, Buffer by_token, Buffer by_column);

void dropout(Buffer values, Buffer token_ids, RandomKey key, float probability);

void route(const RoutingRule& rule, Buffer logits, Buffer bias, Buffer experts, Buffer weights);
void route_backward(const RoutingRule& rule, Buffer logits, Buffer experts, Buffer grad_weights,
                    Buffer grad_logits);
void permute(int64_t width, Buffer row_of_choice, Buffer tokens, Buffer rows);
void combine(int64_t width, Buffer row_of_choice, Buffer rows, Buffer tokens);

struct GateArgs {
  Gating kind;
  int64_t width;  // of the output
  Buffer bias;    // may be empty
  Buffer experts;
  Buffer weights;
  Buffer choice_of_row;
};
void gate_forward(const GateArgs& gate, Buffer input, Buffer output);
void gate_backward(const GateArgs& gate, Buffer grad_output, Buffer input, Buffer grad_input,
                   Buffer grad_weights);

// `blocks` must be aligned to 4 bytes, and `values` to 32.
void expand(formats::Packing packing, Buffer blocks, Buffer values);

// For NormalTable. Unlike the others it runs on this thread's own stream, and waits for it.
void draw_normals(Buffer factors, RandomKey key, int64_t first, Buffer pinned);

// `weights` may be empty.
void cross_entropy(Buffer logits, int64_t vocabulary, float cap, Buffer targets, Buffer weights,
                   Buffer log_probabilities, Buffer hits);

// Rows of `logits` are `stride` apart. A `temperature` of 0 takes the likeliest token.
void draw_tokens(DType dtype, const void* logits, int64_t stride, int64_t vocabulary,
                 float temperature, Buffer uniform, Buffer tokens);

// Where a kernel puts a bf16 matrix in fp8. Its arrays must be aligned to 16 bytes.
struct Fp8Result {
  Fp8Format format;
  int64_t rows;
  Buffer straight;  // this or the next may be empty
  Buffer transposed;
  Buffer scale;
  Buffer peaks;  // scratch of two fp32 zeros. If it is empty, `scale` is known and only read.
};
void round_to_fp8(Buffer values, const Fp8Result& result);
// `statistics` is scratch for two fp32 a row.
void norm_forward(const NormArgs& norm, Buffer input, Buffer residual, Buffer sum,
                  Buffer statistics, const Fp8Result& output);
void activation_forward(Activation kind, int64_t width, Buffer input, const Fp8Result& output);
void activation_backward(Activation kind, int64_t width, Buffer grad_output, Buffer input,
                         const Fp8Result& grad_input);

struct Fp8Operand {
  Buffer fp8;
  Buffer scale;
  int64_t rows;
  Fp8Format format;
};
// `result` becomes a b^T + bias, or has that added. It is bf16 or fp32. `bias` may be empty.
void fp8_gemm(const Fp8Operand& a, const Fp8Operand& b, Buffer bias, Buffer result, bool adds,
              Buffer workspace);

struct GpuDescription {
  std::string name;
  int major;  // of its compute capability
  int minor;
};
GpuDescription describe_gpu(int index);

}  // namespace sluice::kernels::cuda
