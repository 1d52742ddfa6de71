#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "sluice/core/random.h"
#include "src/data/dataset.h"
#include "src/kernels/attention.h"
#include "src/nn/expert_group.h"
#include "src/nn/key_value_cache.h"
#include "src/nn/sequence_group.h"

namespace sluice::nn {

// The next tokens of a sequence that is being generated.
struct Continuation {
  std::span<const int32_t> tokens;
  int64_t position = 0;            // of tokens[0]
  int64_t length = 0;              // of the sequence so far, which may go on beyond these
  std::span<const int32_t> pages;  // of the cache
  // For transformers' layers: which of their own caches it has, and its prompt's images.
  int64_t slot = 0;
  std::string_view attachment;
};

// Rows that pass through a block together, as one run of tokens with no padding.
//
// In a sequence-parallel group each member holds an equal part of that run, and only `segments` and
// the dropout of attention speak of the whole. A few untrained tokens, a segment of their own, even
// it out.
struct MicroBatch {
  struct Setting {
    int64_t row_length = 0;
    int64_t sequence_length = 0;
    at::Device device = at::kCPU;
    std::optional<RandomKey> dropout;
    const SequenceGroup* group = nullptr;
    const ExpertGroup* experts = nullptr;
  };

  // `where` has their places in the step's global batch. Dropout is keyed on those, so it does not
  // change with the split. Both must outlive this object.
  MicroBatch(std::span<const data::Row> some, std::span<const int64_t> where,
             const Setting& setting);
  // With no tokens: this rank only runs its experts, for the micro-batches that others have.
  explicit MicroBatch(const ExpertGroup& served) : experts(&served) {}
  MicroBatch(std::span<const Continuation> parts, KeyValueCache& into, at::Device device);
  // A step of decoding, of which the host knows nothing but the number of tokens.
  MicroBatch(at::Tensor last_tokens, const kernels::Pages& where, at::Tensor places_in_cache,
             KeyValueCache& into);

  int64_t size() const { return is_idle() ? 0 : tokens.numel(); }
  bool is_idle() const { return !tokens.defined(); }
  // Its segments, but for the one that evens out a group's parts.
  int64_t records() const { return std::ssize(sequence_lengths_); }
  // Up to `count` of its tokens, for operators that take each by itself.
  MicroBatch slice(int64_t first, int64_t count) const;
  // The mask of the dropout called `name`.
  kernels::Dropout dropout(std::string_view name, float probability) const;
  kernels::Dropout attention_dropout(std::string_view name, float probability) const;

  // int32: 1 for each token of a sequence that is longer than `limit`. Undefined stands for none.
  at::Tensor in_sequences_beyond(int64_t limit) const;

  // Between a number for each of this rank's tokens, and one for each of the rows' tokens.
  std::vector<float> of_all_tokens(const at::Tensor& own) const;
  at::Tensor of_own_tokens(std::vector<float> all) const;

  at::Tensor tokens;     // int32, like the next two
  at::Tensor targets;    // or kUntrained
  at::Tensor positions;  // within the segment
  at::Tensor trained;    // int64: where the targets are trained. Undefined if nearly all are.
  kernels::Segments segments;
  std::span<const data::Row> rows;
  std::span<const int64_t> places;
  int64_t first_token_id = 0;
  const SequenceGroup* group = nullptr;
  const ExpertGroup* experts = nullptr;  // null if this rank has them all

  // In generation, which has neither rows nor targets. It has either of the last two.
  KeyValueCache* cache = nullptr;
  at::Tensor cache_places;  // int32
  std::optional<kernels::Sequences> sequences;
  std::optional<kernels::Pages> pages;

 private:
  void lay_out_segments(at::Device device);
  template <class T>
  std::vector<T> own_part(std::vector<T> all, T filler) const;

  std::optional<RandomKey> key_;
  int64_t filler_ = 0;  // tokens
  at::Tensor token_ids_;
  at::Tensor all_token_ids_;
  std::vector<int64_t> sequence_lengths_;         // by segment, but for the filler
  mutable std::map<int64_t, at::Tensor> beyond_;  // by limit; made on first use
};

}  // namespace sluice::nn
