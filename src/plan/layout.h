// A model's sizes and names: all that the planner and the files need to know of it. No LibTorch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/buffer.h"
#include "sluice/core/numeric.h"
#include "sluice/optim/config.h"
#include "src/formats/packing.h"

namespace sluice::plan {

// Parameters and shards start at multiples of this many elements, which suits GEMM and SIMD.
inline constexpr int64_t kAlignment = 128;

struct Initializer {
  float mean = 0;
  float deviation = 0;
};

// A tensor as transformers names and stores it. It is one contiguous range of its unit.
struct NamedTensor {
  std::string name;
  std::vector<int64_t> shape;
  Initializer initializer;
  bool transposed = false;  // a matrix that is stored as [inputs, outputs]
  bool is_bias = false;     // of all experts, and so a matrix
  bool is_buffer = false;   // no parameter: it never changes, and is always fp32
  bool is_held = false;     // it gets no gradient, and so no update, though its unit does
  int64_t offset = 0;

  int64_t elements() const;

  // `range` holds the unit's elements from `first` on. If some are this tensor's, calls
  // `visit(the first of those within the tensor, their part of the range)`.
  template <class Visit>
  void visit_part_in(int64_t first, Buffer range, Visit visit) const {
    const int64_t begin = std::max(first, offset);
    const int64_t end = std::min(first + range.elements, offset + elements());
    if (begin < end) visit(begin - offset, range.slice(begin - first, end - begin));
  }
};

struct ParameterId {
  int unit = 0;
  int index = 0;

  auto operator<=>(const ParameterId&) const = default;
};

// A tensor as a block computes with it: named tensors end to end (queries, keys and values make
// one matrix), and perhaps padding after them. Padding is zero, has no gradient, and stays zero.
struct Parameter {
  std::vector<int64_t> shape;
  std::vector<NamedTensor> tensors;
  int64_t offset = 0;
  // Of a frozen one that lora.train_also names: what is used and trained in its place.
  std::optional<ParameterId> trained_copy;

  int64_t elements() const;
  bool is_held() const { return std::ranges::all_of(tensors, &NamedTensor::is_held); }
  // Biases and norms do not.
  bool decays() const { return shape.size() > 1 && !tensors[0].is_bias && !is_held(); }
};

// How a unit is kept between its uses.
struct UnitFormat {
  DType weights = DType::kFp32;  // as they are used
  // A frozen unit has none, and so no gradient and no part in a checkpoint.
  std::optional<StateFormat> state = StateFormat::kFp32;
  // If given, a frozen unit is packed in every tier and as it is gathered.
  std::optional<formats::Packing> packing;

  // What holds that many weights, which is a multiple of kAlignment.
  DType stored_type() const { return packing ? DType::kByte : weights; }
  int64_t stored_elements(int64_t count) const {
    return packing ? formats::packed_bytes(*packing, count) : count;
  }
};

// Parameters that are gathered together, as one flat buffer. Those that decay come first.
struct UnitLayout {
  std::string name;
  UnitFormat format;
  std::vector<Parameter> parameters;
  int64_t elements = 0;
  int64_t decayed = 0;
  // Under expert parallelism, a unit that is one matrix of all experts is sharded like any other,
  // but a rank gathers only one of this many equal parts: the one that its own shard is in.
  int parts = 1;

  bool frozen() const { return !format.state; }
  // The gathered buffer is `shards` of these, so it may end in padding.
  int64_t shard_elements(int shards) const;
  std::vector<NamedTensor> tensors() const;  // by offset
  // The name of the tensor that holds `element`, or else the unit's own.
  std::string name_at(std::optional<int64_t> element) const;
};

// How many tokens the mean one of a segment attends to.
double mean_reach(double segment_length, int64_t window);

// Work for each token.
struct Cost {
  double flops = 0;
  double attention_flops = 0;  // in a full row
  double bytes = 0;            // moved by operators that are bound by memory
  double frozen_flops = 0;     // the part of `flops` whose weights need no gradient
  double fp8_flops = 0;        // the part that is in fp8

  Cost& operator+=(const Cost& other);
  double backward_flops() const { return (2 * flops) - frozen_flops; }
};

// An activation that a block's forward leaves for its backward.
struct SavedEntry {
  std::string name;
  int64_t bytes_per_token = 0;
  bool recomputable = false;
  Cost cost;        // of recomputing it from the entries before it
  int tensors = 1;  // that its bytes may be divided among
};

struct BlockLayout {
  std::string name;
  std::vector<int> units;
  bool backward_reads_weights = true;
  std::vector<SavedEntry> saved;
  Cost forward;
  int64_t output_bytes_per_token = 0;
  // The most that it holds for one micro-batch beside what it saves, its input and its output.
  int64_t scratch_bytes_per_token = 0;
  int64_t slice_tokens = 0;           // the head works through this many tokens at a time...
  int64_t slice_bytes_per_token = 0;  // ...and holds this much for each of them
  int64_t matrix_bytes = 0;  // but at least this, for a matrix that it expands or for its gradient
  Cost repeated;             // the part of forward that backward does again in any plan
  int64_t exchanged_bytes_per_token = 0;  // in forward; twice that in backward
  // To other ranks' experts and back. Backward moves half as much again.
  int64_t routed_bytes_per_token = 0;
  int64_t cached_bytes_per_token = 0;  // in generation
  int64_t window = 0;                  // of its attention; 0 for none
  double bytes_per_micro_batch = 0;    // that it moves however few the tokens are
};

// A second copy of the trained units' weights, which a pass can use in their place.
enum class ShadowWeights : uint8_t {
  kNone,
  kFixed,
  kMixed,  // it follows the model, so it has a master's precision and is part of a checkpoint
};

struct ModelLayout {
  DType precision = DType::kFp32;  // of activations, and of weights as they are used
  int64_t sequence_length = 0;     // of the longest segment
  int sequences_per_row = 1;       // 2 for a preference pair
  int sequence_parallel = 1;       // the ranks that share each row
  int expert_parallel = 1;         // the ranks among which a layer's experts are divided
  ShadowWeights shadow = ShadowWeights::kNone;
  bool fp8 = false;  // the layers' GEMMs round their bf16 factors to it
  // Hooks drive it. Its blocks then come in any order, and say nothing of their activations.
  bool has_hooks = false;
  std::vector<UnitLayout> units;
  std::vector<BlockLayout> blocks;  // the last is the head
  int64_t tile_tokens = 0;          // that the MLPs take at a time; 0 for all
  int64_t ample_tokens = 0;         // of a micro-batch, if its GEMMs need more than a dense model's
  int64_t constant_bytes = 0;       // of tables that the blocks keep
  int64_t sampling_bytes = 0;       // that the head takes to choose tokens
  int64_t logit_bytes = 0;          // of one token
  int64_t loading_bytes = 0;        // of tensors, before the first step

  const char* precision_name() const;
  int64_t row_length() const { return sequences_per_row * sequence_length; }

  int add_unit(std::string name, UnitFormat format);
  // `tensors` are stacked by rows. With `padded_rows`, zero rows follow up to that many.
  ParameterId add_parameter(int unit, std::vector<NamedTensor> tensors, int64_t padded_rows = 0);

  const Parameter& at(ParameterId id) const { return units.at(id.unit).parameters.at(id.index); }
  bool trains(ParameterId id) const {
    return units.at(id.unit).frozen() ? at(id).trained_copy.has_value() : !at(id).is_held();
  }
  std::vector<int> trained_units() const;
  std::optional<formats::Packing> packing() const;  // of those units that are packed
  int64_t count_parameters() const;
  int64_t count_trained_parameters() const;
};

// Counts forward and backward, with no recomputation and only the causal half of attention. That is
// the numerator of MFU.
class FlopCounter {
 public:
  explicit FlopCounter(const ModelLayout& model);

  double below_head(std::span<const int32_t> segment_lengths) const;
  double of_head(int64_t trained_tokens) const {
    return head_ * static_cast<double>(trained_tokens);
  }

 private:
  double per_token_ = 0;
  double head_ = 0;
  std::map<int64_t, double> per_pair_;  // of a token and one that it attends to, by window
};

}  // namespace sluice::plan
