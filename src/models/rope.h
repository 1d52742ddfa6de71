// RoPE's keys in a config. transformers 5 keeps them all in rope_parameters, while 4 has
// rope_scaling and the rest outside. Both are read, and an export has both, since each version
// ignores the other's.
#pragma once

#include <cstdint>
#include <memory>

#include "src/models/architecture.h"

namespace sluice::models {

struct RopeShape {
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  bool may_be_partial = false;  // the family heeds partial_rotary_factor
};

// Of the object that counts: rope_scaling or rope_parameters.
const char* rope_key(const formats::ModelConfig& config);

// Both also set the model's `longer_rows_work` and `config_for_export`.
std::shared_ptr<const nn::RopeSpec> read_rope(const formats::ModelConfig& config,
                                              const RopeShape& shape, Architecture& model);

// For a family whose layers with a window turn their heads in a way of their own. transformers 4's
// keys are then those of the other layers, but for `sliding_theta_key`, which may be null.
struct RopeByLayerType {
  std::shared_ptr<const nn::RopeSpec> full;
  std::shared_ptr<const nn::RopeSpec> sliding;
};
RopeByLayerType read_rope_by_layer_type(const formats::ModelConfig& config, const RopeShape& shape,
                                        const char* sliding_theta_key, double sliding_theta,
                                        Architecture& model);

}  // namespace sluice::models
