// What a Hugging Face config.json says about a model. No LibTorch.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "src/kernels/kinds.h"

namespace sluice {

// Which names the tensors have, and which way round the matrices are stored.
enum class Family : uint8_t { kGpt2, kLlama };

struct Rope {
  std::vector<float> frequencies;  // radians a position, for each pair of a head's elements
  float amplitude = 1;
};

struct Dropouts {
  float embedding = 0;
  float attention = 0;
  float residual = 0;
};

struct Architecture {
  struct Layer {
    int64_t window = 0;  // 0: none
    double attention_scale = 1;
  };

  std::string model_type;
  Family family = Family::kLlama;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t feed_forward = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_dim = 0;
  std::vector<Layer> layers;

  int64_t max_positions = 0;
  bool longer_rows_work = true;  // than max_positions, though the model has not seen any
  std::optional<Rope> rope;      // else positions are learned

  NormKind norm = NormKind::kRms;
  float norm_eps = 0;
  Activation activation = Activation::kSwiGlu;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool tied = false;
  std::optional<int64_t> padding_token;  // looking it up trains nothing, as in transformers

  Dropouts dropouts;
  float initial_deviation = 0;

  // Sets every dropout that this family has.
  void set_dropout(float probability);
};

// Reads the layouts of transformers 4 and 5. A model that Sluice would not compute exactly as
// transformers does is an InputError that names the feature.
Architecture read_architecture(const std::filesystem::path& config_json);

}  // namespace sluice
