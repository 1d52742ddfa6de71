// What a decoder is made of, as plain values. A family's file fills these in, and each part of
// src/nn is built from its own spec alone. No LibTorch.
//
// Names are transformers' names of modules, within their layer. A dropout that is empty is one that
// the family does not have, so model.dropout does not turn it on.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "sluice/core/stream.h"
#include "src/checkpoint/lora_config.h"
#include "src/kernels/kinds.h"
#include "src/plan/layout.h"

namespace sluice::nn {

struct NormSpec {
  std::string name;
  int64_t width = 0;
  kernels::NormKind kind = kernels::NormKind::kRms;
  float eps = 0;
};

struct Projection {
  std::string name;
  int64_t width = 0;
};

// Projections that read the same input, and so share one GEMM.
struct LinearSpec {
  int64_t inputs = 0;
  std::vector<Projection> outputs;
  bool bias = false;
  float deviation = 0;      // of random weights
  bool transposed = false;  // the matrix is stored as [inputs, outputs]
};

struct RopeSpec {
  // Radians a position, for each pair that is turned. Those may be only the start of a head.
  std::vector<float> frequencies;
  float amplitude = 1;
  int64_t original_positions = 0;  // of the model before its context was extended
  // If given, they take the others' place in a sequence that is longer than that.
  std::vector<float> long_frequencies;
  // Queries are scaled by 1 + this * log(1 + floor(position / original_positions)).
  double query_growth = 0;
};

struct AttentionSpec {
  // Each spans one head, or all of them. Its width says which.
  struct Norms {
    NormSpec queries;
    NormSpec keys;
  };

  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_dim = 0;
  LinearSpec input;  // queries, keys and values, side by side
  LinearSpec output;
  std::optional<Norms> norms;
  std::shared_ptr<const RopeSpec> rope;  // may be null. Layers that share one share its table.
  int64_t window = 0;                    // 0 for none
  double scale = 1;
  double soft_cap = 0;  // of the scores; 0 for none
  std::optional<float> dropout;
  std::optional<std::string> sinks;  // the name of a score for each head that attends to nothing
};

struct MlpSpec {
  LinearSpec up;  // with the gate first, if the activation has one
  kernels::Activation activation = kernels::Activation::kSwiGlu;
  LinearSpec down;
};

// The weighted sum of some experts for each token, which are gated MLPs.
struct ExpertsSpec {
  std::string router = "mlp.gate";
  kernels::RoutingRule rule;
  bool router_bias = false;
  std::optional<std::string> choice_bias;  // the name of a buffer that steers the choice

  std::string block = "mlp";  // their module is its `experts`
  int64_t hidden = 0;
  int64_t width = 0;  // of one
  kernels::Gating gating = kernels::Gating::kSwiGlu;
  bool bias = false;
  float deviation = 0;
  bool transposed = false;

  std::optional<MlpSpec> shared;           // an expert that every token takes
  std::optional<std::string> shared_gate;  // a projection to one number, whose sigmoid weighs it
};

using SublayerSpec = std::variant<AttentionSpec, MlpSpec, ExpertsSpec>;

// stream += scale * dropout(post_norm(sublayer(pre_norm(stream))))
struct ResidualSpec {
  std::optional<NormSpec> pre_norm;
  SublayerSpec sublayer;
  std::optional<NormSpec> post_norm;
  double scale = 1;
  std::optional<float> dropout;
};

using LayerSpec = std::vector<ResidualSpec>;

struct EmbeddingSpec {
  struct LearnedPositions {
    std::string name;
    int64_t count = 0;
  };

  std::string name = "embed_tokens";
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  float deviation = 0;
  std::optional<int64_t> padding_token;  // looking it up trains nothing, as in transformers
  double scale = 1;
  std::optional<LearnedPositions> positions;
  std::optional<float> dropout;
};

struct HeadSpec {
  NormSpec norm;
  bool tied = false;  // it uses the embedding's matrix
  double logit_divisor = 1;
  double soft_cap = 0;  // of the logits; 0 for none
};

struct DecoderSpec {
  std::string prefix = "model.";  // of every name but the head's matrix
  std::string layer_list = "layers";
  EmbeddingSpec embedding;
  std::vector<LayerSpec> layers;
  HeadSpec head;

  // The first; null in a dense model.
  const ExpertsSpec* experts() const {
    for (const LayerSpec& layer : layers) {
      if (const auto* found = std::get_if<ExpertsSpec>(&layer.back().sublayer)) return found;
    }
    return nullptr;
  }
};

// How a frozen model's projections are packed.
struct Quantization {
  formats::Packing packing = formats::Packing::kNf4;
  bool is_demanded = false;        // else a matrix whose sizes do not suit is left expanded
  std::set<std::string> left_out;  // tensors that the model's files do not have in that format
};

// A pattern of model.freeze matches any run of a name's parts: "layers.0", "*norm", "mlp.*_proj".
inline bool matches_parts(const std::string& pattern, const std::string& name) {
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + name + ".").c_str(), 0) == 0;
}

// How a decoder is to be computed. Nothing here depends on where its state is kept.
struct DecoderOptions {
  DeviceKind device = DeviceKind::kCpu;
  DType precision = DType::kFp32;
  int64_t sequence_length = 0;
  bool deterministic = false;
  checkpoint::LoraConfig lora;
  std::optional<StateFormat> state = StateFormat::kFp32;  // with none, nothing is trained
  int sequences_per_row = 1;                              // this and the rest: as in ModelLayout
  int sequence_parallel = 1;
  int expert_parallel = 1;
  plan::ShadowWeights shadow = plan::ShadowWeights::kNone;
  bool fp8 = false;
  // The layers' matrices are frozen and nothing is generated, so they are rounded to fp8 only once.
  bool stores_fp8 = false;
  bool tiles_long_rows = true;  // see Mlp
  std::optional<Quantization> quantization;
  double router_loss = 0;           // its weight
  std::vector<std::string> frozen;  // model.freeze

  int all_to_all_ranks() const { return sequence_parallel + expert_parallel - 1; }
  bool freezes(const std::string& name) const {
    return std::ranges::any_of(frozen, [&](const auto& it) { return matches_parts(it, name); });
  }
};

}  // namespace sluice::nn
