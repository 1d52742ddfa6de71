// Causal attention within segments, with grouped queries, a sliding window and dropout.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "sluice/core/error.h"
#include "sluice/core/numeric.h"
#include "src/kernels/fused.h"

namespace sluice::kernels {

// How a micro-batch's tokens divide into runs that attend only to themselves.
struct Segments {
  std::vector<int32_t> lengths;
  at::Tensor offsets;      // int32 [segments + 1], beside the activations
  bool full_rows = false;  // all have the run's sequence length
};

// Each is [tokens, heads, head_dim] with any stride between tokens. Keys and values may have fewer
// heads than queries.
struct Heads {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
};

// Where a sequence with these pages has a token in a cache.
inline int32_t place_in_cache(std::span<const int32_t> pages, int64_t position) {
  return (pages[position / kPageTokens] * kPageTokens) + narrow<int32_t>(position % kPageTokens);
}
// Puts the keys and values at int32 `places` of a cache, which is [2, tokens, heads, head_dim].
void store_in_cache(const at::Tensor& cache, const Heads& heads, const at::Tensor& places);

// While prompts are read, a segment is the end of a sequence, whose earlier tokens have keys too.
struct Sequences {
  struct InCache {
    std::span<const int32_t> pages;
    int64_t length = 0;  // with the segment's own tokens
  };
  Sequences(std::span<const InCache> all, at::Device device);
  // With these sequences' keys and values out of a cache's, one after the other.
  Heads gather(const Heads& cached) const;

  std::vector<int32_t> starts{0};  // among those, and then their end
  std::vector<int32_t> lengths;
  at::Tensor starts_on_device;
  at::Tensor places;  // in the cache
};

// In decoding each token is the last of a sequence, and the keys and values are a whole cache's.
// Only the device knows how long the sequences are. Both are int32.
struct Pages {
  at::Tensor table;      // [sequences, the most pages that one may have]
  at::Tensor positions;  // of the tokens
};

struct Attention {
  const Segments* segments = nullptr;
  double scale = 1;
  int64_t window = 0;   // how many tokens one sees, itself included; 0 for all
  double soft_cap = 0;  // unless it is 0, a score becomes cap * tanh(score / cap)
  Dropout dropout;
  // The fused kernels draw their own dropout masks, from this seed instead of the tokens' ids.
  uint64_t fused_seed = 0;
  bool deterministic = false;
  int64_t first_head = 0;  // among the model's, for dropout
  // One of these in generation, which has no backward. Pages need no segments.
  const Sequences* sequences = nullptr;
  const Pages* pages = nullptr;
  // For each head, a score that takes part in every softmax but has no value. May be undefined.
  at::Tensor sinks;

  int64_t longest() const;  // of the segments
  int64_t most_keys() const;
  // How many earlier tokens one sees, if the window hides any.
  std::optional<int64_t> reach() const;
};

// The output, shaped like the queries, and after it whatever else the backward needs.
// All contiguous.
using Attended = std::vector<at::Tensor>;

// A way to compute attention. Its backward takes only what its own forward has left.
//
// Sinks need nothing of it but the log-sum-exp of the scores. They are added to that afterwards,
// and the output is scaled to match, after which the usual backward is right.
struct AttentionBackend {
  const char* name;
  bool (*supports)(const Attention& attention, const at::Tensor& queries);
  Attended (*forward)(const Attention& attention, const Heads& heads);
  Heads (*backward)(const Attention& attention, const Heads& heads, const Attended& attended,
                    const at::Tensor& grad_output);
  // A view of its log-sum-exp, with the tokens in order and the heads last.
  at::Tensor (*log_sums)(const Attended& attended) = [](const Attended& it) { return it.at(1); };

  // `forward`, with any sinks.
  Attended attend(const Attention& attention, const Heads& heads) const;
  // fp32.
  at::Tensor sinks_backward(const Attention& attention, const Attended& attended,
                            const at::Tensor& grad_output) const;
};

// Else only the reference takes such heads.
bool has_fused_attention(const at::TensorOptions& options, int64_t head_dim);

// Those that support this, in the order of preference. The last is the reference, which supports
// everything.
std::vector<AttentionBackend> attention_backends(const Attention& attention,
                                                 const at::Tensor& queries);

inline AttentionBackend preferred_backend(const Attention& attention, const at::Tensor& queries) {
  return attention_backends(attention, queries)[0];
}

// The reference takes this many queries at a time, so its memory is linear in a segment's length.
inline constexpr int64_t kAttentionTile = 128;
// cuDNN's ragged backward takes three fp32 arrays like the queries, for a multiple of this many.
inline constexpr int64_t kRaggedTokenMultiple = 1024;

}  // namespace sluice::kernels
