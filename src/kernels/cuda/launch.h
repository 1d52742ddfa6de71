// Launchers of the CUDA kernels. They take plain buffers, so nvcc never compiles LibTorch, and run
// on LibTorch's current stream. Activations are fp32, bf16 or fp16; the arithmetic is always fp32.
// The headers one folder up say what each operator computes.
#pragma once

#include <cstdint>
#include <string>

#include "sluice/core/buffer.h"
#include "sluice/core/random.h"
#include "src/kernels/kinds.h"

struct CUstream_st;

namespace sluice::cuda {

// Calls are guarded with `if constexpr (kBuilt)`, so a build without CUDA needs no definitions.
#ifdef SLUICE_WITH_CUDA
inline constexpr bool kBuilt = true;
#else
inline constexpr bool kBuilt = false;
#endif

CUstream_st* current_stream();

struct NormArgs {
  NormKind kind;
  float eps;
  Buffer weight;  // its length is the width of a row
  Buffer bias;    // may be empty
};

// `residual` and `sum` are both given or both empty.
void norm_forward(const NormArgs& norm, Buffer input, Buffer residual, Buffer sum, Buffer output);
// `statistics` is scratch for two fp32 a row. `partials` gets fp32 rows that add up to the weight's
// gradient; their number is the caller's choice. `grad_residual` may be empty.
void norm_backward(const NormArgs& norm, Buffer grad_output, Buffer input, Buffer grad_residual,
                   Buffer grad_input, Buffer statistics, Buffer partials);

// [tokens, heads, head_dim] with a gap between tokens.
struct StridedHeads {
  void* data;
  int64_t token_stride;
};
struct RopeShape {
  DType dtype;
  int64_t heads;
  int64_t head_dim;
};
void rope(const RopeShape& shape, StridedHeads to, StridedHeads from, Buffer table,
          Buffer positions, bool inverse);

// `width` is that of the output.
void activation_forward(Activation kind, int64_t width, Buffer input, Buffer output);
void activation_backward(Activation kind, int64_t width, Buffer grad_output, Buffer input,
                         Buffer grad_input);

void dropout(Buffer values, Buffer token_ids, RandomKey key, float probability);

// `weights` may be empty.
void cross_entropy(Buffer logits, int64_t vocabulary, Buffer targets, Buffer weights,
                   Buffer log_probabilities);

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
  Buffer codes;
  Buffer scale;
  int64_t rows;
  Fp8Format format;
};
// A bf16 `result` becomes a b^T + bias, and an fp32 one has a b^T added. `bias` may be empty.
void fp8_gemm(const Fp8Operand& a, const Fp8Operand& b, Buffer bias, Buffer result,
              Buffer workspace);

struct GpuDescription {
  std::string name;
  int major;  // of its compute capability
  int minor;
};
GpuDescription describe_gpu(int index);

}  // namespace sluice::cuda
