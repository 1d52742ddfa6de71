#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "sluice/core/random.h"
#include "src/data/dataset.h"
#include "src/kernels/attention.h"

namespace sluice {

class KeyValueCache;
class Team;

// The next tokens of a sequence that is being generated.
struct Continuation {
  std::span<const int32_t> tokens;
  int64_t slot = 0;      // in the cache
  int64_t position = 0;  // of tokens[0]
};

// Rows that pass through a block together, as one run of tokens with no padding.
//
// In a team each member holds an equal part of that run, and only `segments` and the dropout of
// attention speak of the whole. A few untrained tokens, a segment of their own, even it out.
struct MicroBatch {
  struct Setting {
    int64_t row_length = 0;
    int64_t sequence_length = 0;
    at::Device device = at::kCPU;
    std::optional<RandomKey> dropout;
    const Team* team = nullptr;
  };

  // `first` is the place of some[0] in the step's global batch. Dropout is keyed on that, so it
  // does not change with the split. The rows must outlive this object.
  MicroBatch(std::span<const Row> some, int64_t first, const Setting& setting);
  MicroBatch(std::span<const Continuation> parts, KeyValueCache& into, at::Device device);

  int64_t size() const { return tokens.numel(); }
  // Up to `count` of its tokens, for operators that take each by itself.
  MicroBatch slice(int64_t first, int64_t count) const;
  // The mask of the dropout called `name`.
  kernels::Dropout dropout(std::string_view name, float probability) const;
  kernels::Dropout attention_dropout(std::string_view name, float probability) const;

  // Between a number for each of this rank's tokens, and one for each of the rows' tokens.
  std::vector<float> of_all_tokens(const at::Tensor& own) const;
  at::Tensor of_own_tokens(std::vector<float> all) const;

  at::Tensor tokens;     // int32, like the next two
  at::Tensor targets;    // or kUntrained
  at::Tensor positions;  // within the segment
  kernels::Segments segments;
  std::span<const Row> rows;
  int64_t first_row = 0;
  int64_t first_token_id = 0;
  const Team* team = nullptr;

  // In generation, which has neither rows nor targets.
  KeyValueCache* cache = nullptr;
  kernels::Sequences sequences;
  at::Tensor cache_places;  // int64

 private:
  void lay_out_segments(at::Device device);
  template <class T>
  at::Tensor upload_own(std::vector<T> all, T filler, at::Device device) const;

  std::optional<RandomKey> key_;
  int64_t filler_ = 0;  // tokens
  at::Tensor token_ids_;
  at::Tensor all_token_ids_;
};

}  // namespace sluice
